"""`nemo-rlhf doctor`. This process imports nothing heavy, so that it can tell of whatever hangs or crashes."""

import os
import platform
import textwrap
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version

from nemo_rlhf.child import Child
from nemo_rlhf.cli.tool_schemas import DoctorConfig
from nemo_rlhf.engines.catalogue import LIBRARIES
from nemo_rlhf.errors import UserError
from nemo_rlhf.launcher import without_launcher

PACKAGES = ("nemo_rlhf", "torch", "megatron-core", "transformers", "triton", "transformer-engine", "apex", "ray")


def doctor(config: DoctorConfig) -> None:
    _show("python", platform.python_version())
    for package in PACKAGES:
        try:
            _show(package, version(package))
        except PackageNotFoundError:
            _show(package, "not installed")
    _try("describe", timeout=config.timeout)

    failed = []
    for name in [*config.engines] if config.engines else ["native", *LIBRARIES]:
        library = LIBRARIES.get(name)
        print()
        if library and library.missing:
            _show(name, f"{library.missing}. {library.how_to_install}")
            failed += [name] * bool(config.engines)
            continue
        try:
            _show(name, f"{library.title} {library.probe(config.timeout)}" if library else "built in")
            _try("exercise", name, config.timeout, timeout=config.timeout)
            _show("", "works")
        except UserError as error:
            _show("  FAILED", str(error))
            failed.append(name)
    if failed:
        raise UserError(f"These engines do not work here: {', '.join(failed)}.")


def _try(method: str, *arguments: object, timeout: float) -> None:
    # An engine's own deadline comes first, since it can say more.
    child = Child("The trial", "nemo_rlhf.cli.trial:Trial", 1.25 * timeout, without_launcher(os.environ))
    with closing(child):
        for name, finding in child.stream(method, *arguments):
            _show(name, finding)


def _show(name: str, finding: str) -> None:
    print(f"{name:20}{textwrap.indent(finding, ' ' * 20).lstrip()}", flush=True)
