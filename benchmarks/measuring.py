"""The time and peak memory of a command. Call it before importing TensorFlow, as a child inherits the peak."""

import os
import subprocess
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: int  # Of the largest single process.
    succeeded: bool


def measured(command, must_succeed=True):
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status and must_succeed:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 // 10**6, status == 0)
