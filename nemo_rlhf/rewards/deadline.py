"""A limit on the time that a user's function may take.

It runs on the main thread, since many set alarms of their own, which they could not do on another.
"""

import faulthandler
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rlhf.child import descendants, kill_all

SECONDS_TO_GIVE_WAY = 30


class Overdue(BaseException):
    """Not an Exception, which the function might catch before it tried again."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises `Overdue` within the code. After any failure, the processes that the code started are killed."""
    earlier = descendants()
    try:
        with interrupt_after(seconds):
            yield
    except BaseException:
        kill_all(descendants() - earlier)
        raise


@contextmanager
def interrupt_after(seconds: float) -> Iterator[None]:
    """Raise `Overdue` within the code once it has run for `seconds`."""
    handler = signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # Code that is stuck outside Python, or has taken the alarm, ends the process with a traceback of where it is.
    faulthandler.dump_traceback_later(seconds + SECONDS_TO_GIVE_WAY, exit=True, file=2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        faulthandler.cancel_dump_traceback_later()


def _interrupt(*_: object) -> None:
    raise Overdue
