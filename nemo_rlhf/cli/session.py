"""What every command that runs a model starts with."""

from datetime import date
from functools import cached_property

from nemo_rlhf.cli.engine_choice import build_engine, choose_engine
from nemo_rlhf.cli.footprint import Device, check_engine_fits
from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.data.chat_choice import chat_of
from nemo_rlhf.data.datasets import Datasets
from nemo_rlhf.data.settings import ModelSettings
from nemo_rlhf.engines.frozen import Frozen
from nemo_rlhf.engines.settings import EngineSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import GIB, choose_dtype, get_host_memory_bytes, gpu_bytes, local_ranks
from nemo_rlhf.model_files import resolve_revision
from nemo_rlhf.pretrained import Pretrained
from nemo_rlhf.protocols import Engine, Sampler
from nemo_rlhf.training.settings import DeviceSettings
from nemo_rlhf.world import World

REPLIES_PER_PROMPT_IN_A_CHUNK = 8  # chunks are sized for training, where each prompt brings many samples


def prompts_per_chunk(settings: EngineSettings, world: World) -> int:
    return settings.prompts_per_chunk or world.size * (16 if world.device.type == "cpu" else 256)


class Session:
    """The ranks, and the model's config and tokenizer. No weights are loaded yet."""

    def __init__(
        self,
        model: ModelSettings,
        device: DeviceSettings,
        world: World,
        today: date | None = None,
        setting: str = "model.path",
        scalar_head: bool = False,
    ) -> None:
        self.world, self.today = world, today or world.once(date.today)
        self.dtype = world.once(lambda: choose_dtype(device.precision, world.device))
        self._device_settings = device
        is_main_model = setting == "model.path"
        # Other models inherit the main model's settings, but not its revision. All ranks read the same commit.
        commit = world.once(lambda: resolve_revision(model.path, setting, model.revision if is_main_model else None))
        self.source = Pretrained(model.path, setting, scalar_head, commit, self.dtype)
        if is_main_model and getattr(model, "lora_rank", None):
            self.source.check_adapter_can_be_stacked()
        self.template_arguments = model.chat_template_kwargs or {}
        self.chat = chat_of(self.source, model, self.today, is_main_model)
        self.templates: dict[str, str] = {"chat": self.source.tokenizer.get_chat_template()}
        """The source of each template that has been read, by its group of settings."""
        context = self.source.config.max_position_embeddings
        self.max_length = model.max_seq_length or context
        if self.max_length > context:
            raise UserError(f"model.max_seq_length={self.max_length} exceeds the model's context of {context}.")
        self.datasets = Datasets(self.chat, self.max_length, world.spread)

    @cached_property
    def device(self) -> Device:
        """As memory is planned for it."""
        on_gpu, stated = self.world.device.type == "cuda", self._device_settings.device_memory_gib
        own = gpu_bytes(self.world.device) or get_host_memory_bytes() / local_ranks()
        return Device(on_gpu, stated * GIB if stated else min(self.world.gather(lambda: own)), self.dtype)

    def choose_engine[Settings: EngineSettings](self, settings: Settings) -> Settings:
        return choose_engine(settings, self.source, self.device, self.world)

    def engine(self, chosen: EngineSettings, sleeps: bool) -> Engine:
        return build_engine(chosen, self.source, self.chat, self.max_length, self.device, self.world, sleeps)

    def frozen(self, settings: EngineSettings, sleeps: bool = False) -> Frozen:
        chosen = self.choose_engine(settings)
        check_engine_fits(self.source, chosen, self.device)
        return Frozen(self.engine(chosen, sleeps), self.source.weights)

    def chat_model(self, sampler: Sampler) -> ChatModel:
        return ChatModel(sampler, self.chat, self.max_length, self.world.spread)

    def load(self, settings: EngineSettings) -> ChatModel:
        """The model as it was saved."""
        return self.chat_model(self.frozen(settings))

    def prompts_to_answer_at_once(self, settings: EngineSettings, replies_to_each: int) -> int:
        return prompts_per_chunk(settings, self.world) * max(1, REPLIES_PER_PROMPT_IN_A_CHUNK // replies_to_each)
