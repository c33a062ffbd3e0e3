"""Ending the worker process when one task takes more memory than its input can justify."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

OUT_OF_MEMORY = 86  # The exit status that the worker's parent reports as having run past the memory limit.
_SECONDS_BETWEEN_LOOKS = 0.02


@contextmanager
def memory_ceiling(growth: int) -> Iterator[None]:
    """Meanwhile, end the process if it grows by more than so many bytes. No exception could stop TensorFlow's C++."""
    process, done = psutil.Process(), threading.Event()
    ceiling = process.memory_info().rss + growth

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if process.memory_info().rss > ceiling:
                os._exit(OUT_OF_MEMORY)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
