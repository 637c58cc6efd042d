"""The external engines, and whether they can be used here. Quick to import, so that a refusal is quick too."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from nemo_rlhf.child import Child
from nemo_rlhf.engines.compatibility import find_trtllm_incompatibility, find_vllm_incompatibility
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import without_launcher

SECONDS_TO_IMPORT = 300


@dataclass(frozen=True)
class Library:
    title: str
    backend: str
    modules: tuple[str, ...]
    how_to_install: str
    minimum_version: str
    find_incompatibility: Callable[[Any], str | None]

    @property
    def missing(self) -> str | None:
        if absent := [module for module in self.modules if not find_spec(module)]:
            return f"{' and '.join(absent)} {'are' if absent[1:] else 'is'} not installed"
        return None

    def probe(self, timeout: float) -> str:
        """Its version. It is imported in another process, since an import can hang or crash."""
        if self.missing:
            raise UserError(self.missing)
        child = Child(self.title, self.backend, timeout, without_launcher(os.environ) | {"TLLM_DISABLE_MPI": "1"})
        try:
            version: str = child.call("version")
        finally:
            child.close()
        self.check_version(version)
        return version

    def check_version(self, version: str) -> None:
        if Version(version) < Version(self.minimum_version):
            raise UserError(f"{self.title} {version} is too old. Install {self.minimum_version} or later.")


# In the order in which `auto` tries them.
LIBRARIES = {
    "trtllm": Library(
        "TensorRT-LLM",
        "nemo_rlhf.engines.external.trtllm:TrtllmBackend",
        ("tensorrt_llm", "ray"),
        "Use the image that this project's Dockerfile builds, or on a machine with NVIDIA GPUs run "
        "`pip install --pre 'tensorrt-llm>=1.3.0rc24' ray`.",
        minimum_version="1.3.0rc24",  # earlier releases silently ignore repetition_penalty
        find_incompatibility=find_trtllm_incompatibility,
    ),
    "vllm": Library(
        "vLLM",
        "nemo_rlhf.engines.external.vllm:VllmBackend",
        ("vllm",),
        "Run `pip install vllm`.",
        minimum_version="0.32",
        find_incompatibility=find_vllm_incompatibility,
    ),
}


def require_installed(engine: str) -> None:
    if (library := LIBRARIES.get(engine)) and library.missing:
        raise UserError(
            f"generation.engine={engine} needs {library.title}, and {library.missing}. {library.how_to_install} "
            "generation.engine=native needs nothing more."
        )


def require_compatible(engine: str, config: Any) -> None:
    """Raise if `engine` cannot faithfully run and refit the model that `config` describes."""
    if (library := LIBRARIES.get(engine)) and (reason := library.find_incompatibility(config)):
        alternatives = [name for name, other in LIBRARIES.items() if not other.find_incompatibility(config)]
        raise UserError(
            f"generation.engine={engine} does not support this model: {reason}. "
            f"Set generation.engine to {' or '.join([*alternatives, 'native'])}."
        )


def choose_automatically(config: Any, on_gpu: bool, in_bf16: bool) -> tuple[str, str]:
    """Return the first engine that is usable for the model, and the reason, with that for each engine skipped."""
    if not on_gpu or not in_bf16:
        return "native", f"an external engine is chosen only {'in bf16' if on_gpu else 'on a GPU'}"
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not all(device.strip().isdigit() for device in visible_devices.split(",") if device):
        return "native", f"an external engine needs indices in CUDA_VISIBLE_DEVICES, which is {visible_devices}"
    reasons = []
    for name, library in LIBRARIES.items():
        if not library.missing and (incompatibility := library.find_incompatibility(config)):
            reasons.append(f"{library.title} does not support this model: {incompatibility}")
            continue
        try:
            version = library.probe(SECONDS_TO_IMPORT)
        except UserError as error:
            reasons.append(str(error).splitlines()[0].rstrip("."))
        else:
            return name, "; ".join([*reasons, f"{library.title} {version} is usable"])
    return "native", "; ".join(reasons)
