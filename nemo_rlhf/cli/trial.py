"""The doctor's examinations, each in a process of its own."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil
import torch

from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.hardware import GIB, get_host_memory_bytes, has_bf16, memory_in_use, release_cached_memory
from nemo_rlhf.world import World

Findings = Iterator[tuple[str, str]]

CACHE_GIB = 1.0  # large enough to stand out from whatever else comes and goes


class Trial:
    def __init__(self, folder: Path) -> None:
        self._folder, self._world = folder, World()

    def describe(self) -> Findings:
        precision = "bf16" if has_bf16(self._world.device) else "fp32"
        ram = get_host_memory_bytes() / GIB
        yield "cpu", f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, {ram:.0f} GiB"
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}"
        yield "runs use", f"{self._world.device.type} in {precision}"

    def exercise(self, name: str, timeout: float) -> Findings:
        """Refit, generate and unload; then the same after a step so large that the old weights would show."""
        from nemo_rlhf.actor.megatron_actor import MegatronActor  # after `World` has claimed the device
        from nemo_rlhf.cli.session import Session
        from nemo_rlhf.engines.probes import Probes
        from nemo_rlhf.engines.settings import EngineSettings
        from nemo_rlhf.objectives.losses import LikelihoodLoss
        from nemo_rlhf.random_model import write_random_model
        from nemo_rlhf.training.settings import DeviceSettings

        model = ActorSettings(path=write_random_model(self._folder / "model"))
        session = Session(model, DeviceSettings(), self._world)
        actor = MegatronActor(session.source, model, OptimSettings(), self._world, session.dtype)
        probes, settings = Probes(session.chat, session.dtype), {"kv_cache_gib": CACHE_GIB, "engine_timeout": timeout}
        chosen = session.choose_engine(EngineSettings(engine=name, **settings))  # type: ignore[arg-type]
        can_sleep = name == "trtllm" or self._world.device.type == "cuda"
        with closing(session.engine(chosen, sleeps=True)) as engine:
            for cycle in (1, 2):
                engine.refit(actor.weights())
                gap, awake = probes.check(engine, probes.score(actor)), self._gib()
                yield f"  refit {cycle}", f"log-probs within {gap:.2g} of the actor's"
                engine.unload()
                if (freed := awake - self._gib()) < 0.8 * CACHE_GIB and can_sleep:
                    raise UserError(f"Unloading gave back {freed:.2f} GiB, and the cache alone took {CACHE_GIB:g}")
                outcome = f"{freed:.2f} GiB came back" if can_sleep else "on a CPU, its process keeps the memory"
                yield f"  unload {cycle}", outcome
                actor.train(probes.examples, LikelihoodLoss(), lr=0.01)
        yield "  optimizer", actor.optimizer_name

    def close(self) -> None:
        self._world.leave()

    def _gib(self) -> float:
        """On a CPU, what is allocated: a cache that was hardly used is hardly resident."""
        release_cached_memory(device := self._world.device)
        if device.type == "cuda":
            return memory_in_use(device) / GIB
        return sum(one.memory_info().vms for one in (psutil.Process(), *psutil.Process().children(True))) / GIB
