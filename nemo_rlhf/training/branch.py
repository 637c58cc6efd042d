"""A run that starts from an iteration of another."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.training.run_folder import RunFolder, differences

# What the parent's model, and its samples, were made with. Another value could have no effect.
SHAPED_THE_MODEL = ("sha256.model.path",)
SHAPED_THE_SEED_STAGE = ("sha256.data.seed", "seed_stage.*")
SHAPED_THE_SAMPLES = (
    *(
        "generation.*",
        "*judge.*",
        "rewards",
        "sha256.rewards.*",
        "sha256.code.rewards.*",
        "sha256.*judge.model",
        "writer.*",
        "sha256.*.template",
        "sha256.data.train",
    ),
    *("data.prompts_per_iteration", "algorithm.drop_cut_off"),
)


@dataclass(frozen=True)
class Branch:
    parent: RunFolder
    iteration: int
    reuses_samples: bool

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> "Branch | None":
        """Where the run of this description started."""
        if not (origin := description.get("branch") or {}).get("run"):
            return None
        return cls(RunFolder(Path(origin["run"])), origin["iteration"], origin["reuse_samples"])

    def inherited(self, number: int) -> Path:
        """The folder of one of the parent's iterations, which may itself have come from another run."""
        if (origin := Branch.of(self.parent.description())) and number <= origin.iteration:
            return origin.inherited(number)
        return self.parent.iteration(number)

    def model(self) -> str | None:
        """Its folder, or None for iteration 0 of a run without a seed stage or calibration: the initial model."""
        folder = self.inherited(self.iteration)
        if not (folder / "model").is_dir():
            if self.iteration == 0 and not RunFolder(folder.parent).description()["data"].get("seed"):
                return None
            finished = [f"iteration_{number}" for number in self.parent.finished_iterations()]
            raise UserError(
                f"branch.iteration={self.iteration}: there is no {folder / 'model'}. "
                f"The run has finished: {', '.join(finished) or 'nothing'}."
            )
        return str(folder / "model")

    def next_iteration(self) -> Path:
        return self.inherited(self.iteration + 1)

    @property
    def lender(self) -> RunFolder:
        """The run that made the next iteration's samples."""
        return RunFolder(self.next_iteration().parent)

    def check(self, description: Mapping[str, Any], at_default: Collection[str] = ()) -> None:
        seed_stage = SHAPED_THE_SEED_STAGE if description["data"]["seed"] else ()
        _refuse_changes(self.parent, description, at_default, SHAPED_THE_MODEL + seed_stage)
        if self.reuses_samples:
            _refuse_changes(self.lender, description, at_default, SHAPED_THE_SAMPLES)


def _refuse_changes(
    source: RunFolder, description: Mapping[str, Any], at_default: Collection[str], fixed: tuple[str, ...]
) -> None:
    changes = differences(source.description(), description, at_default)
    if refused := [text for key, text in changes.items() if any(fnmatch(key, pattern) for pattern in fixed)]:
        heading = f"What this run takes from {source.path} was made with other settings:"
        raise UserError("\n".join([heading, *refused, "Give the same, or branch from an earlier point."]))
