"""The actor as a sampler: its weights go to the engine when they are needed there, and are checked on arrival."""

from collections.abc import Callable, Iterable

from nemo_rlhf.data.chat import ChatModel
from nemo_rlhf.engines.memory import DeviceMemory, Phase, Resident
from nemo_rlhf.engines.on_demand import OnDemand
from nemo_rlhf.engines.probes import Probes
from nemo_rlhf.progress import Stopwatch
from nemo_rlhf.protocols import Actor, Engine
from nemo_rlhf.records import Metrics


class Rollout(OnDemand):
    """Refits once for each version of the weights, however often it is asked to sample, unless it has had to leave."""

    def __init__(self, engine: Engine, probes: Probes, memory: DeviceMemory, stopwatch: Stopwatch) -> None:
        self._engine, self._probes, self._memory, self._stopwatch = engine, probes, memory, stopwatch
        self._version: int | None = None
        self.other_models: Iterable[ChatModel] = ()
        memory.add_engine(Resident(leave=self._unload, is_present=False))

    def start(self, actor: Actor, log: Callable[[Metrics], None]) -> None:
        """After all that uses this sampler has been checked, and before any training that a bad engine would waste."""
        self._actor, self._log = actor, log
        with self._memory.switch(Phase.START):
            self._engine.start()

    def clear_cache(self) -> None:
        """The judges' too, or a chunk's rounding would depend on where the run was resumed."""
        for sampler in (self._engine, *(model.sampler for model in self.other_models)):
            sampler.clear_cache()

    def close(self) -> None:
        self._engine.close()

    def _ready(self) -> Engine:
        if self._version != self._actor.version:
            with self._stopwatch.phase("refit"):
                with self._memory.switch(Phase.REFIT):
                    expected = self._probes.score(self._actor)
                    self._engine.refit(self._actor.weights())
                with self._memory.switch(Phase.ROLLOUT):
                    self._log({"refit/logprob_gap": self._probes.check(self._engine, expected)})
            self._version = self._actor.version
        return self._engine

    def _unload(self) -> None:
        self._engine.unload()
        self._version = None
