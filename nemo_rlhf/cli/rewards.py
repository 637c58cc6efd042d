"""From the names in `rewards` to the things that score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path

from nemo_rlhf.cli.session import Session
from nemo_rlhf.cli.tool_schemas import ToolConfig
from nemo_rlhf.cli.train_schemas import TrainConfig
from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.engines.memory import DeviceMemory
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import choose_dtype, local_ranks
from nemo_rlhf.model_files import ModelFiles, resolve_revision
from nemo_rlhf.protocols import Reward
from nemo_rlhf.records import Prompt
from nemo_rlhf.rewards.functions import FunctionReward, is_function
from nemo_rlhf.rewards.judge import Judge
from nemo_rlhf.rewards.names import BUILT_IN_FUNCTIONS, JUDGES, Entry, parse_entry
from nemo_rlhf.rewards.pairwise import RoundRobin
from nemo_rlhf.rewards.server import Server
from nemo_rlhf.rewards.settings import JudgeSettings, JudgeSource, PairwiseSettings, ReferenceJudgeSettings
from nemo_rlhf.rewards.trl_arguments import TrainerState
from nemo_rlhf.rewards.user_function import FUNCTION_NAME
from nemo_rlhf.rewards.user_modules import list_source_files
from nemo_rlhf.rewards.weighted import Part, WeightedRewards
from nemo_rlhf.training.settings import DeviceSettings
from nemo_rlhf.world import World


@dataclass
class RewardBuilder:
    """`config` has a group of settings for each judge. `policy` gives the model that judges where none is named."""

    config: TrainConfig | ToolConfig
    prompts: Sequence[Prompt]
    policy: Callable[[], ChatModel]
    engine: EngineSettings
    device: DeviceSettings
    memory: DeviceMemory
    world: World
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the models that were opened, by the setting that names each."""
    today: date | None = None
    """The run's first day, which a chat template may print."""
    templates: dict[str, str] = field(default_factory=dict)
    """The source of each judge's template, by its group."""
    local_judges: dict[str, ChatModel] = field(default_factory=dict)
    get_trainer_state: Callable[[], TrainerState] | None = None
    """None outside training."""

    def weighted(
        self, entries: Sequence[str], rows: Sequence[Prompt] = (), built: Mapping[str, Part] | None = None
    ) -> WeightedRewards:
        """Each must apply to some of `rows`, by default all the prompts. `built` are made by the caller."""
        parsed = list(map(parse_entry, entries))
        for entry in parsed:
            self.check_rows(entry.name, rows or self.prompts)
        parts = {
            entry.label: ((built or {}).get(entry.name) or self._part(entry))._replace(weight=entry.weight)
            for entry in parsed
        }
        return WeightedRewards(parts)

    def one(self, entry: str) -> Reward:
        weighted = self.weighted([entry])
        return lambda prompts, replies, seeds: [replace(one, parts={}) for one in weighted(prompts, replies, seeds)]

    def judging_model(self, group: str) -> ChatModel | Server:
        settings: JudgeSource = getattr(self.config, group)
        if settings.server:
            return Server(group, settings, self.world.once, self.config.model.chat_template_kwargs)
        if not settings.model:
            return self.policy()
        if settings.model not in self.local_judges:
            model = replace(self.config.model, path=settings.model, max_seq_length=None)
            session = Session(model, self.device, self.world, self.today, f"{group}.model")
            frozen = session.frozen(self.engine, sleeps=self.memory.takes_turns)
            frozen.before_use = self.memory.add_guest(frozen.unload)
            self.local_judges[settings.model] = session.chat_model(frozen)
            self.fingerprints[f"{group}.model"] = self.world.once(session.source.fingerprint)
        return self.local_judges[settings.model]

    def check_rows(self, reward: str, rows: Sequence[Prompt]) -> None:
        column = BUILT_IN_FUNCTIONS.get(reward)
        if reward in JUDGES and isinstance(settings := getattr(self.config, reward, None), ReferenceJudgeSettings):
            column = settings.column
        if column and all(prompt.columns.get(column) is None for prompt in rows):
            raise UserError(f"The reward {reward} needs the column `{column}`, and no row has it.")

    def _part(self, entry: Entry) -> Part:
        if is_function(entry.name):
            get_state = self.get_trainer_state or partial(create_trainer_state, self.world)
            return Part(FunctionReward(entry.name, self.prompts, self.world.spread, get_state))
        judges = [name for name in JUDGES if hasattr(self.config, name)]
        if entry.name in judges:
            return self._judge(entry.name)
        if "/" not in entry.name and not Path(entry.name).is_dir():
            raise UserError(
                f"There is no reward {entry.name!r}. A reward is one of {', '.join([*BUILT_IN_FUNCTIONS, *judges])}, "
                "a path/to/file.py:function, or a reward model's folder or Hub id."
            )
        from nemo_rlhf.rewards.reward_model import RewardModel  # takes seconds

        files = ModelFiles(entry.name, "rewards", self.world.once(partial(resolve_revision, entry.name, "rewards")))
        device = self.world.device
        dtype = choose_dtype(self.device.precision, device)
        model = RewardModel(files, device, dtype, self.world.spread, self.today, self.config.model.chat_template_kwargs)
        model.before_use = self.memory.add_guest(model.offload)
        self.fingerprints[f"rewards.{entry.label}"] = self.world.once(files.fingerprint)
        return Part(model, success=0)

    def _judge(self, group: str) -> Part:
        settings: JudgeSettings | PairwiseSettings = getattr(self.config, group)
        model = self.judging_model(group)
        judge = (
            RoundRobin(group, settings, model)
            if isinstance(settings, PairwiseSettings)
            else Judge(settings, model, group)
        )
        self.templates[group] = judge.template.source
        return judge_part(judge) if isinstance(judge, Judge) else Part(judge, success=0.5)


def create_trainer_state(world: World) -> TrainerState:
    """Return this rank's state before the first step."""
    return TrainerState(is_world_process_zero=world.is_main, is_local_process_zero=world.rank % local_ranks() == 0)


def list_reward_sources(config: TrainConfig) -> dict[str, dict[str, Path]]:
    """Map each user function of `config` to its source files. The keys do not change when the files move."""
    names = {f"rewards.{parse_entry(name).label}": name for name in getattr(config, "reward_names", ())}
    for setting in ("judge.verifier", "validation.reward", *(f"{group}.parser" for group in JUDGES)):
        group, _, key = setting.partition(".")
        names[setting] = getattr(getattr(config, group, None), key, None) or ""
    matches = {setting: FUNCTION_NAME.fullmatch(name) for setting, name in names.items()}
    return {setting: list_source_files(Path(match[1])) for setting, match in matches.items() if match}


def is_local_model(config: object, reward: str) -> bool:
    if judge := getattr(config, reward, None) if reward in JUDGES else None:
        return bool(judge.model and not judge.server)
    return not is_function(reward)


def judge_part(judge: Judge) -> Part:
    return Part(judge, success=(judge.settings.min_score + judge.settings.max_score) / 2)
