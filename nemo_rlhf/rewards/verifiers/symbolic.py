"""math-verify, in a process of its own.

Its own timeout is an alarm on the clock, which works only on the main thread, fires sooner on a busy machine, and does
not bound memory. Here a formula gets a budget of CPU time and memory, and the worst it can do is cost a restart.
"""

import contextlib
import functools
import os
import resource
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_rlhf.errors import UserError
from nemo_rlhf.rewards.verifiers.plain_numbers import MAX_ROUNDING_ERROR

CPU_SECONDS = 2.0
SPARE_BYTES = 2**30
SECONDS_TO_ANSWER = 60  # for starting, and for native code that ignores signals
MAX_WORKING_DIGITS = 400


@functools.lru_cache(maxsize=2**14)
def can_read(formula: str) -> bool:
    return _CLIENT.ask("can_read", formula)


@functools.lru_cache(maxsize=2**14)
def are_equal(expected: str, given: str) -> bool:
    return _CLIENT.ask("are_equal", expected, given)


class _Client:
    def __init__(self) -> None:
        self._child: Any = None
        self._lock = threading.Lock()

    def ask(self, method: str, *formulas: str) -> bool:
        with self._lock:
            for _ in range(2):  # the first failure may not be this formula's fault
                # It is put back only after an answer, so that no later question gets an interrupted one's.
                child, self._child = self._child or self._start(), None
                with contextlib.suppress(UserError):
                    verdict = child.call(method, *formulas)
                    self._child = child
                    return verdict
            return False

    @staticmethod
    def _start() -> Any:
        from nemo_rlhf.child import Child

        child = Child("math-verify", f"{__name__}:Checker", SECONDS_TO_ANSWER, os.environ)
        child.call("can_read", "1")  # a broken installation is an error, not a wrong answer
        return child


_CLIENT = _Client()


class _OutOfTime(BaseException):
    """Not an Exception, which math-verify would catch before it tried another way."""


class Checker:
    """What runs in the child."""

    def __init__(self, folder: Path) -> None:
        import math_verify
        import psutil

        self._library = math_verify
        # No argument controls this comparison, which every element of a set, interval or matrix goes through.
        grader = math_verify.grader
        grader.sympy_numeric_eq = functools.partial(_compare_numbers, grader.sympy_numeric_eq)
        self._verify(r"\frac{x}{2}", r"\sqrt{2}")  # the first use loads the grammar, and is not to be charged for
        allowed, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if allowed == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, ceiling))
        signal.signal(signal.SIGPROF, _interrupt)

    def can_read(self, formula: str) -> bool:
        return _within_budget(lambda: self._parse(formula))

    def are_equal(self, expected: str, given: str) -> bool:
        return _within_budget(lambda: self._verify(expected, given))

    def close(self) -> None:
        pass

    def _verify(self, expected: str, given: str) -> bool:
        return self._library.verify(self._parse(expected), self._parse(given), timeout_seconds=None)

    def _parse(self, formula: str) -> list[Any]:
        # Only the whole formula counts. By default it would go on to look for any number within it.
        return self._library.parse(
            rf"\boxed{{{' '.join(formula.split())}}}",
            [self._library.LatexExtractionConfig(boxed_match_priority=0)],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=None,
        )


def _compare_numbers(compare_approximately: Callable[..., bool], first: Any, second: Any, *precisions: int) -> bool:
    """Tighten math-verify's absolute tolerance, under which any two values below 1e-17 are equal."""
    import sympy

    if not compare_approximately(first, second, *precisions):
        return False
    if first.is_Matrix or first.has(sympy.UnevaluatedExpr) or second.has(sympy.UnevaluatedExpr):
        return True  # a matrix's elements have been compared here, and a percentage equals its bare number
    has_decimal = first.has(sympy.Float) or second.has(sympy.Float)
    difference = first.doit() - second.doit()
    if difference == 0:
        return True
    if not difference.is_number:
        return has_decimal  # math-verify goes on to simplify the difference, which is exact
    if has_decimal:
        return bool(abs(difference.evalf()) <= MAX_ROUNDING_ERROR * abs(first.evalf()))
    try:
        return difference.evalf(maxn=MAX_WORKING_DIGITS, strict=True) == 0
    except sympy.PrecisionExhausted:
        return True  # indistinguishable from zero


def _within_budget(work: Callable[[], Any]) -> bool:
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, 0.1)  # it repeats, in case a bare `except` swallows it
        try:
            return bool(work())
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return False


def _interrupt(*_: Any) -> None:
    raise _OutOfTime
