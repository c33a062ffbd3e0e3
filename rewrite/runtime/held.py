"""The worker's side of streaming: graphs that stay loaded while batch after batch goes through them."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from mprewrite.ir.dtypes import Array
from mprewrite.runtime.sessions import Job, LoadedJob, Outcome, Run, failures

_HELD: dict[int, tuple[LoadedJob, Run, ExitStack]] = {}


def hold(key: int, job: Job) -> None:
    """Load a job that has one run, in place of whatever the key held."""
    release(key)
    with ExitStack() as stack, failures():
        _HELD[key] = LoadedJob(job, stack), job.runs[0], stack.pop_all()


def run_held(key: int, feeds: dict[str, Array]) -> Outcome:
    """Make the held job's run with these inputs."""
    loaded, run, _ = _HELD[key]
    with failures():
        return loaded.run(replace(run, feeds=feeds))


def release(key: int) -> None:
    if key in _HELD:
        _HELD.pop(key)[2].close()
