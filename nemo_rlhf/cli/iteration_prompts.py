"""Where an iteration's prompts come from: the file, a model that writes them, or another run with its samples."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rlhf.algorithms.self_rewarding import share_of_prompts
from nemo_rlhf.cli.plans import Run
from nemo_rlhf.cli.session import Session
from nemo_rlhf.cli.train_schemas import SelfRewardingConfig
from nemo_rlhf.data.files import read_json_values
from nemo_rlhf.data.rows import read_rows
from nemo_rlhf.data.settings import RowSettings
from nemo_rlhf.engines.frozen import Frozen
from nemo_rlhf.engines.memory import Phase
from nemo_rlhf.engines.rollout import Rollout
from nemo_rlhf.records import Prompt, get_template_fields
from nemo_rlhf.seeds import derive_seed
from nemo_rlhf.synthesis.prompt_writer import PromptWriter
from nemo_rlhf.training import atomic
from nemo_rlhf.training.sample_log import SampleLog

WRITTEN = "prompts.jsonl"


class IterationPrompts:
    def __init__(self, config: SelfRewardingConfig, run: Run, rollout: Rollout, reserve: int) -> None:
        self._config, self._run, self._reserve = config, run, reserve
        self._world, session = run.session.world, run.session
        rows = read_rows(config.data.train, config.data)
        self.from_file = [] if config.writer.count else session.datasets.prompts(rows, reserve)
        if config.writer.count:
            self._writing: Rollout | Frozen = rollout
            if config.writer.model:
                model = replace(config.model, path=config.writer.model, max_seq_length=None)
                session = Session(model, config.trainer, self._world, session.today, setting="writer.model")
                self._writing = session.frozen(config.generation)
            chunk = session.prompts_to_answer_at_once(config.generation, 1)
            self._write = PromptWriter(config.writer, session.chat_model(self._writing), rows, chunk)
            run.session.templates["writer"] = self._write.template.source
        if run.branch and run.branch.reuses_samples:
            self._world.once(SampleLog(run.branch.next_iteration()).check_is_complete)

    def __call__(self, number: int) -> list[Prompt]:
        branch = self._run.branch
        if branch and branch.reuses_samples and number == branch.iteration + 1:
            return self._adopted(branch.next_iteration(), self._run.folder.iteration(number))
        if self._config.writer.count:
            return self._written(number)
        return share_of_prompts(self.from_file, self._config.data.prompts_per_iteration, number)

    def _adopted(self, theirs: Path, ours: Path) -> list[Prompt]:
        """The prompts of another run's samples, which this run has from here on."""
        if written := self._read(theirs):
            self._save(written, ours)
        conversations = self._world.once(lambda: SampleLog(ours).adopt(SampleLog(theirs)))
        fields = self._world.once(lambda: _read_template_fields(ours / "samples.jsonl"))
        return [self._run.session.datasets.build_prompt(*pair) for pair in zip(conversations, fields, strict=True)]

    def _written(self, number: int) -> list[Prompt]:
        """Saved, since the policy that wrote them is gone after the iteration's first step."""
        path = self._run.folder.iteration(number) / WRITTEN
        if not self._world.once(path.exists):
            self._save(self._write_new(number), path.parent)
        rows = self._world.once(lambda: read_rows(str(path), RowSettings(system=self._config.data.system)))
        return self._run.session.datasets.prompts([replace(row, prompt_was_text=True) for row in rows], self._reserve)

    def _write_new(self, number: int) -> list[str]:
        branch = self._run.branch
        folders = [
            branch.inherited(n) if branch and n <= branch.iteration else self._run.folder.iteration(n)
            for n in range(1, number)
        ]
        earlier = [text for folder in folders for text in self._read(folder)]
        if isinstance(self._writing, Frozen):
            self._run.memory.enter(Phase.OTHER_MODEL)
        with self._run.stopwatch.phase("prompts"):
            texts = self._write(derive_seed(self._config.trainer.seed, "prompts", number), earlier)
        if isinstance(self._writing, Frozen):
            self._writing.close()
        return texts

    def _save(self, texts: list[str], folder: Path) -> None:
        rows = ({"prompt": [{"role": "user", "content": text}]} for text in texts)
        self._world.once(lambda: atomic.write_lines(folder / WRITTEN, rows))

    def _read(self, folder: Path) -> list[str]:
        path = folder / WRITTEN
        return self._world.once(lambda: [row.opening for row in read_rows(str(path))] if path.exists() else [])


def _read_template_fields(samples_path: Path) -> list[dict[str, Any]]:
    """Return the template fields of each sampled prompt, in the order of first occurrence."""
    rows = (row for _, row in read_json_values(str(samples_path)))
    return list({row["prompt_index"]: get_template_fields(row) for row in rows}.values())
