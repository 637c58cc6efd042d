"""Load and call a user's function, named as `path/to/file.py:function`."""

import asyncio
import atexit
import functools
import inspect
import math
import re
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.deadline import Overdue, deadline
from nemo_rlhf.rewards.user_modules import load_module

FUNCTION_NAME = re.compile(r"(.+\.py):(\w+)")
TIMEOUT = 600  # seconds for one call of a user's function, unless it has a `timeout` attribute


class UserFunction:
    def __init__(self, name: str) -> None:
        if not (parts := FUNCTION_NAME.fullmatch(name)):
            raise UserError(f"{name!r} does not name a function. Write it as path/to/file.py:function.")
        self.name = name
        self._path = Path(parts[1]).expanduser().resolve()
        self._function_name = parts[2]
        module, self._scope = load_module(self._path)
        self.function: Any = getattr(module, self._function_name, None)
        if not callable(self.function):
            raise UserError(f"{parts[1]} has no function named {self._function_name}.")
        self._timeout = getattr(self.function, "timeout", TIMEOUT)
        if not (isinstance(self._timeout, int | float) and 0 < self._timeout < 1e9):
            raise UserError(f"The timeout of {name} must be a positive number of seconds, and is {self._timeout!r}.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function under its timeout, await its result and consume it if it is an iterator."""
        with self.guard_call():
            result = self.function(*args, **kwargs)
            if inspect.isawaitable(result):
                result = _run_until_complete(result)
            return list(result) if isinstance(result, Iterator) else result

    @contextmanager
    def guard_call(self) -> Iterator[None]:
        """Apply the file's import scope and the function's timeout, and turn any failure into a `UserError`."""
        try:
            with self._scope.activate(), deadline(self._timeout):
                yield
        except Overdue as error:
            raise UserError(
                f"{self.name} hung{self._format_line(error)}: it did not return within {self._timeout:g} seconds. "
                f"If it needs longer, write `{self._function_name}.timeout = SECONDS` below it."
            ) from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise UserError(
                f"{self.name} failed{self._format_line(error)}: {error!r}. "
                "Fix it, or return None for such an input. The same command resumes a run."
            ) from error

    def _format_line(self, error: BaseException) -> str:
        """Name the last line of the function's file in the traceback of `error`."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == self._path]
        return f" at line {lines[-1]}" if lines else ""


def parse_score(value: Any, name: str) -> float | None:
    """Convert what the function `name` returned for one text. None and NaN mean no score, as in TRL."""
    try:
        score = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise UserError(f"{name} must return a number or None for each text, and returned {value!r}.") from error
    if math.isinf(score):
        raise UserError(f"{name} returned {score}. Return a finite number, or None for no score.")
    return None if math.isnan(score) else score


@functools.cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop of all calls: a module-level client or semaphore binds to the first loop that uses it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def _run_until_complete[Result](awaitable: Awaitable[Result]) -> Result:
    loop = _get_event_loop()
    try:
        return loop.run_until_complete(awaitable)
    except BaseException:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0))  # delivers the cancellations
        raise
