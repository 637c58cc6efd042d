"""Where a run stands, saved together with the actor's state."""

import json
import logging
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import return_freed_memory
from nemo_rlhf.protocols import Actor
from nemo_rlhf.records import Metrics, Work
from nemo_rlhf.training import atomic, checksums
from nemo_rlhf.world import World

log = logging.getLogger(__name__)

POSITION, WORK = "position.json", "round.pickle"
NAME = re.compile(r"iteration_(\d+)_step_(\d+)")


@dataclass
class Position:
    """`step` counts through the whole run; `iteration_step`, `round` and `best_step` count within the iteration."""

    iteration: int
    iteration_step: int = 0
    step: int = 0
    round: int = 0
    round_step: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_value: float | None = None
    rounds_without_scores: int = 0
    consecutive_skipped_steps: int = 0
    judge_checked_step: int | None = None
    metric_lines: int = 0
    unwritten_metrics: Metrics = field(default_factory=dict)

    @property
    def trained_iteration(self) -> int:
        """The one that made the weights. The position that follows an iteration is named for the next."""
        return self.iteration - (self.iteration_step == 0)


class Checkpoints:
    def __init__(self, folder: Path, keep: int, actor: Actor, companions: Mapping[str, Actor], world: World) -> None:
        """Each companion has a subfolder of its name."""
        self.folder, self._keep, self._models, self._world = folder, keep, {"": actor, **companions}, world
        self._found_whole: set[Path] = set()

    def latest(self) -> Position | None:
        """The last that is whole. Any later ones are set aside."""
        damaged: dict[Path, str] = {}
        for path in self._world.once(self._saved):
            if damage := self._damage(path) or self._damage(self._world.once(partial(self._best_of, path))):
                damaged[path] = damage
                continue
            self._world.once(partial(self._set_aside, damaged, path))
            return self._world.once(partial(position_of, path))
        if damaged:
            remedy = "Restore one from a backup, or start a new run from the last iteration_N/model."
            raise UserError("\n".join(["Every checkpoint is damaged:", *(f"  {x}" for x in damaged.values()), remedy]))
        return None

    def save(self, position: Position, unfinished: Work | None = None) -> None:
        path = self._path(position.iteration, position.iteration_step)
        draft = self._world.once(lambda: atomic.draft_folder(path))
        for name, model in self._models.items():
            self._world.once(partial((draft / name).mkdir, exist_ok=True))
            model.save(str(draft / name))
        self._world.once(lambda: (draft / POSITION).write_text(json.dumps(asdict(position), indent=2)))
        if unfinished:
            self._world.once(lambda: (draft / WORK).write_bytes(pickle.dumps(unfinished)))
        checksums.write(draft, self._world)
        self._world.once(partial(atomic.publish, path))
        self._world.once(self._prune)
        return_freed_memory()

    def exists(self, position: Position) -> bool:
        return self._world.once(self._path(position.iteration, position.iteration_step).exists)

    def load(self, iteration: int, iteration_step: int) -> None:
        path = self._path(iteration, iteration_step)
        if damage := self._damage(path):
            raise UserError(f"A checkpoint is damaged: {damage}. Training resumes from an earlier one.")
        for name, model in self._models.items():
            model.load(str(path / name))

    def load_work(self, iteration: int, iteration_step: int) -> Work:
        return pickle.loads((self._path(iteration, iteration_step) / WORK).read_bytes())

    def _path(self, iteration: int, iteration_step: int) -> Path:
        return self.folder / f"iteration_{iteration}_step_{iteration_step}"

    def _saved(self) -> list[Path]:
        return saved_in(self.folder)

    def _best_of(self, path: Path) -> Path:
        """The checkpoint that this one's iteration may yet go back to."""
        position = position_of(path)
        return self._path(position.iteration, position.best_step) if position.best_step else path

    def _damage(self, path: Path) -> str | None:
        if path not in self._found_whole and (damage := checksums.damage(path, self._world)):
            return damage
        self._found_whole.add(path)
        return None

    def _set_aside(self, damaged: Mapping[Path, str], whole: Path) -> None:
        for path, damage in damaged.items():
            atomic.remove_folder(aside := path.with_name(f"damaged_{path.name}"))
            path.rename(aside)
            log.warning("A checkpoint is damaged: %s. Going back to %s; you may delete %s.", damage, whole.name, aside)

    def _prune(self) -> None:
        saved = self._saved()
        needed = set(saved[: self._keep])
        for path in saved[: self._keep]:
            with suppress(OSError, ValueError, TypeError):  # a damaged one has no use for its best
                needed.add(self._best_of(path))
        for path in set(saved) - needed:
            atomic.remove_folder(path)


def position_of(checkpoint: Path) -> Position:
    return Position(**json.loads((checkpoint / POSITION).read_bytes()))


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints, the latest first."""
    names = filter(None, (NAME.fullmatch(path.name) for path in folder.glob("*")))
    return [folder / name[0] for name in sorted(names, key=lambda name: (int(name[1]), int(name[2])), reverse=True)]
