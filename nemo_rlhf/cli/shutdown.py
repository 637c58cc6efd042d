"""A process exit that skips the interpreter's final garbage collections."""

import atexit
import gc
import os
import sys


def register_fast_exit() -> None:
    """Save the seconds that collecting torch's and Megatron's objects would take at exit.

    Call this before importing them: exit handlers run in reverse order, so theirs are then unaffected.
    """
    atexit.unregister(_freeze_objects)
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    gc.freeze()
    # Triton's nanobind modules report every frozen object as a leak on file descriptor 2, and have no switch for that.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
