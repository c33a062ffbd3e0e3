"""The worker's side of bench and --tune."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, cycle, islice
from typing import Any

import tensorflow as tf

from mprewrite.errors import RunFailed
from mprewrite.ir.dtypes import FLOAT16, HALF_FORMATS
from mprewrite.ir.tensorflow_internals import GraphDef, onednn_blocks_fusing, onednn_computes
from mprewrite.runtime.sessions import Job, LoadedJob, Run, device_name, failures

_FEWEST_TURNS, _USUAL_TURNS, _MOST_TURNS, _RACE_SECONDS = 2, 9, 301, 3.0
_FAR_BEHIND = 1.5
_FIRST_CAPABILITY = {"float16": (5, 3), "bfloat16": (8, 0)}
_WARM_UP_RUNS, _WARM_UP_RUNS_PER_BATCH = 5, 2
_LOST_FUSIONS = (
    "oneDNN is on and this CPU has no float16 instructions, so TensorFlow fuses no float16 ops, on the GPU either; "
    "set TF_ENABLE_ONEDNN_OPTS=0 here and where the model is served"
)


def time_alternately(jobs: list[Job], rounds: int) -> tuple[list[list[float]], list[str]]:
    """Return each job's seconds per run, and warnings. Alternating spreads a busy machine's drift over all."""
    seconds: list[list[float]] = [[] for _ in jobs]
    with ExitStack() as stack, failures():
        sessions = [LoadedJob(job, stack).session for job in jobs]
        for job, session in zip(jobs, sessions, strict=True):
            # Every batch is warmed up: XLA compiles and cuDNN tunes once per shape, and values can decide shapes.
            runs = job.runs[:rounds]
            for run in islice(cycle(runs), max(_WARM_UP_RUNS, _WARM_UP_RUNS_PER_BATCH * len(runs))):
                _seconds(session, [run])
        for turn in range(rounds):
            for i in range(len(jobs))[:: 1 if turn % 2 else -1]:
                seconds[i].append(_seconds(sessions[i], [jobs[i].runs[turn % len(jobs[i].runs)]]))
    loses_fusions = device_name() != "CPU" and any(map(_has_float16, jobs)) and onednn_blocks_fusing(FLOAT16)
    return seconds, [_LOST_FUSIONS] if loses_fusions else []


def race(jobs: list[Job]) -> list[list[float] | RunFailed]:
    """Return each job's seconds for all its runs, turn by turn, or its failure. One that is far behind stops early."""
    failed: dict[int, RunFailed] = {}
    seconds: list[list[float]] = [[] for _ in jobs]
    sessions: dict[int, Any] = {}
    with ExitStack() as stack:
        for i, job in enumerate(jobs):
            try:
                with failures():
                    session = LoadedJob(job, stack).session
                    _seconds(session, job.runs * _WARM_UP_RUNS_PER_BATCH)
                sessions[i], job.graph = session, b""
            except RunFailed as failure:
                failed[i] = failure
        end = time.perf_counter() + _RACE_SECONDS
        for turn in count(1):
            for i in sorted(sessions, reverse=bool(turn % 2)):
                with failures():
                    seconds[i].append(_seconds(sessions[i], jobs[i].runs))
            if not sessions or turn == _MOST_TURNS or (turn >= _USUAL_TURNS and time.perf_counter() > end):
                break
            if turn >= _FEWEST_TURNS and time.perf_counter() > end:
                # The first job is what the others are measured against, and the fastest may yet be rejected.
                limit = _FAR_BEHIND * min(seconds[0] or [float("inf")])
                sessions = {i: session for i, session in sessions.items() if min(seconds[i]) <= limit}
    return [failed.get(i, each) for i, each in enumerate(seconds)]


def _seconds(session: Any, runs: Sequence[Run]) -> float:
    start = time.perf_counter()
    for run in runs:
        session.run([run.fetches, run.targets], run.feeds)
    return time.perf_counter() - start


def fast_halves(on_cpu: bool) -> list[str]:
    """Return the half formats that the CPU, or else the first GPU, has instructions for."""
    if on_cpu:
        return [half.name for half in HALF_FORMATS.values() if onednn_computes(half.dtype)]
    details = tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[0])
    return [name for name, first in _FIRST_CAPABILITY.items() if details.get("compute_capability", first) >= first]


def _has_float16(job: Job) -> bool:
    graph = GraphDef.FromString(job.graph)
    nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
    return any("T" in node.attr and node.attr["T"].type == FLOAT16 for node in nodes)
