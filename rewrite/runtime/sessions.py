"""The worker's side: running a graph in a session.

Variables come straight from the checkpoint, because some models run under only one of TensorFlow's loaders.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite.ir.dtypes import Array
from mprewrite.ir.tensorflow_internals import GraphDef
from mprewrite.runtime.metrics import non_finite
from mprewrite.runtime.worker import RunFailed

TAPS = "mprewrite_taps"
_MOST_COMPARED = 4096  # Elements of each variable.
_MOST_SKIPS = 40


@dataclass
class Stored:
    """A variable's handles and where its value comes from: the checkpoint, `value` or `initializers`."""

    handles: list[str]
    key: str | None = None
    slice_spec: str = ""
    stored_dtype: int = 0
    value: Array | None = None
    initializers: list[str] = field(default_factory=list)


@dataclass
class Run:
    feeds: dict[str, Array]
    fetches: dict[str, str]
    targets: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # Variables whose change is wanted.


@dataclass
class Job:
    graph: bytes
    checkpoint: str
    variables: dict[str, Stored]
    initializers: list[str]
    assets: dict[str, str]
    runs: list[Run]
    taps: tuple[int, int] | None = None  # The shape of the variable in which taps record.


@dataclass
class Outcome:
    outputs: dict[str, Array]
    changes: dict[str, Array]
    taps: Array | None
    is_stalled: bool  # Whether a training step was skipped however often it was tried.

    def has_numbers(self) -> bool:
        return any(non_finite(array) < array.size for array in (*self.outputs.values(), *self.changes.values()))


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, TypeError, KeyError, MemoryError) as error:
        text = re.sub(r"\{\{function_node [^}]*\}\} *", "", str(getattr(error, "message", error)))
        nodes = re.findall(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)", text)
        lines = [
            line.strip() for line in text.splitlines() if line.strip() and not line.startswith(("Graph ex", "Det"))
        ]
        cause = next((line for line in lines if not line.startswith(("Node:", "File", "[["))), "an error")
        raise RunFailed(f"{cause[:300]}{f' (at {max(nodes[0])})' if nodes else ''}") from None


class LoadedJob:
    def __init__(self, job: Job, stack: ExitStack, optimize: bool = False) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        config.gpu_options.allow_growth = True
        if not optimize:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        self._job, self._reads = job, {}
        self._feeds: dict[Any, Any] = dict(job.assets)
        self._resets: dict[str, list[Any]] = {}
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(GraphDef.FromString(job.graph), name="")
            for name, stored in job.variables.items():
                self._reads[name] = _read(graph.get_operation_by_name(stored.handles[0]))
            self.session = stack.enter_context(tf.compat.v1.Session(config=config))
            self._load([name for name, stored in job.variables.items() if stored.key or stored.value is not None])
            unstored = [name for name in job.variables if name not in self._resets]
            for name in unstored:
                self.session.run(job.variables[name].initializers, job.assets)
            self.drawn = self.session.run({name: self._reads[name] for name in unstored})
            for name, value in self.drawn.items():
                job.variables[name].value = value
            self._load(unstored)
            self.session.run(job.initializers, job.assets)
            if job.taps:
                with tf.device("/device:CPU:0"):
                    taps = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=job.taps, shared_name=TAPS)
                    self._clear_taps = tf.raw_ops.AssignVariableOp(resource=taps, value=tf.fill(job.taps, -1.0))
                    self._taps = _read(taps.op)

    def _load(self, names: list[str]) -> None:
        graph = self.session.graph
        for name in names:
            stored = self._job.variables[name]
            if stored.value is None:
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=self._job.checkpoint,
                    tensor_names=[stored.key],
                    shape_and_slices=[stored.slice_spec],
                    dtypes=[stored.stored_dtype],
                )
            else:
                value = tf.compat.v1.placeholder(tf.as_dtype(np.asarray(stored.value).dtype))
                self._feeds[value] = stored.value
            self._resets[name] = [_assign(graph.get_operation_by_name(handle), value) for handle in stored.handles]
        self.session.run([self._resets[name] for name in names], self._feeds)

    def run(self, run: Run) -> Outcome:
        """A training step is repeated from the same start until the loss scale has fallen far enough."""
        counters = {name: read for name, read in self._reads.items() if "mprewrite/skipped_steps" in name}
        watched = {name: self._reads[name] for name in run.updated}
        for _ in range(_MOST_SKIPS):
            skipped, before = self._sample(counters), self._sample(watched)
            if self._job.taps:
                self.session.run(self._clear_taps)
            outputs, _ = self.session.run([run.fetches, run.targets], run.feeds)
            after = self._sample(watched)
            if watched:
                self.session.run([self._resets[name] for name in watched], self._feeds)
            is_stalled = any((count != skipped[name]).any() for name, count in self._sample(counters).items())
            if not is_stalled:
                break
        changes = {name: after[name] - before[name] for name in watched if after[name].shape == before[name].shape}
        taps = self.session.run(self._taps) if self._job.taps else None
        return Outcome({name: np.asarray(value) for name, value in outputs.items()}, changes, taps, is_stalled)

    def _sample(self, reads: dict[str, Any]) -> dict[str, Array]:
        arrays = {name: np.ravel(value) for name, value in (self.session.run(reads) if reads else {}).items()}
        return {name: array[:: array.size // _MOST_COMPARED + 1].astype(np.float64) for name, array in arrays.items()}


def _read(handle: Any) -> Any:
    if handle.type != "VarHandleOp":
        return handle.outputs[0]
    return tf.raw_ops.ReadVariableOp(resource=handle.outputs[0], dtype=handle.get_attr("dtype"))


def _assign(handle: Any, value: Any) -> Any:
    dtype = handle.get_attr("dtype")
    value = value if value.dtype == dtype else tf.cast(value, dtype)
    if handle.type == "VarHandleOp":
        return tf.raw_ops.AssignVariableOp(resource=handle.outputs[0], value=value)
    return tf.raw_ops.Assign(ref=handle.outputs[0], value=value, validate_shape=False).op


def execute(job: Job) -> tuple[list[Outcome | RunFailed], dict[str, Array]]:
    """Each run's outcome, and the values that initializers drew, so that another job can start from the same."""
    outcomes: list[Outcome | RunFailed] = []
    with ExitStack() as stack, _failures():
        loaded = LoadedJob(job, stack)
        for run in job.runs:
            try:
                with _failures():
                    outcomes.append(loaded.run(run))
            except RunFailed as failure:
                outcomes.append(failure)
        return outcomes, loaded.drawn


def time_alternately(jobs: list[Job], warm_up: int, rounds: int) -> tuple[str, list[list[float]]]:
    """The device, and each job's seconds per run. Alternating spreads a busy machine's drift over both."""
    seconds: list[list[float]] = [[] for _ in jobs]
    with ExitStack() as stack, _failures():
        sessions = [LoadedJob(job, stack, optimize=True).session for job in jobs]
        for turn in range(warm_up + rounds):
            for i in range(len(jobs))[:: 1 if turn % 2 else -1]:
                run = jobs[i].runs[turn % len(jobs[i].runs)]
                start = time.perf_counter()
                sessions[i].run([run.fetches, run.targets], run.feeds)
                seconds[i].append(time.perf_counter() - start)
    gpus = tf.config.list_physical_devices("GPU")
    device = f"GPU ({tf.config.experimental.get_device_details(gpus[0]).get('device_name')})" if gpus else "CPU"
    return device, [times[warm_up:] for times in seconds]
