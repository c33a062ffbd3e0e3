"""Turning Ctrl-C, SIGTERM and SIGHUP into one KeyboardInterrupt, whose clean-up runs to its end."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # Ctrl-C, a pipeline's timeout, a closed terminal.
_SECONDS_BETWEEN_TRIES = 0.05


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """End the block with KeyboardInterrupt once a stop signal arrives. After the block, such signals are ignored.

    Python drops an exception that is raised in a finalizer, and a library may catch it or raise another in its place.
    So a timer repeats the request until the block has ended.
    """
    is_requested = False

    def interrupt(*_: object) -> None:
        nonlocal is_requested
        is_requested = True
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_TRIES)
        if not _is_cleaning_up():
            raise KeyboardInterrupt

    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]  # As nohup asks.
    for number in (signal.SIGALRM, *heeded):
        signal.signal(number, interrupt)
    try:
        yield
    except Exception:
        if is_requested:
            raise KeyboardInterrupt from None
        raise
    finally:
        for number in (*heeded, signal.SIGALRM):
            signal.signal(number, signal.SIG_IGN)


def _is_cleaning_up() -> bool:
    """Return whether an earlier interrupt is still being handled."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
