"""The worker's side: running a graph in a session.

Variables come straight from the checkpoint, because some models run under only one of TensorFlow's loaders.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite.edit.taps import TAPS
from mprewrite.errors import NoKernel, RunFailed
from mprewrite.ir.dtypes import Array
from mprewrite.ir.tensorflow_internals import GraphDef
from mprewrite.judging.judge import Results
from mprewrite.judging.updates import Change

_MOST_SKIPS = 70  # Enough for the default scale to fall as far as it can.
_NUDGE = 1 + 3e-6
_NO_KERNEL = re.compile(
    r"No OpKernel was registered|No registered '[^']*' OpKernel|Could not find device for node|not among the platforms"
    r"|[Oo]nly supports? (the )?N\w*C|on (device type )?CPU only support|only supported on (the )?GPU"
    r"|not (currently |yet )?(supported|implemented) (on|for) (the )?CPU"
)


@dataclass
class Stored:
    """A variable's handles and where its value comes from: the checkpoint, `value` or `initializers`."""

    handles: list[str]
    key: str | None = None
    slice_spec: str = ""
    stored_dtype: int = 0
    value: Array | None = None
    initializers: list[str] = field(default_factory=list)
    factor: Array | None = None  # What that value is multiplied by.
    is_cursor: bool = False  # Whether it is an integer that runs may change, such as a random seed.


@dataclass
class Run:
    """One call of a session: what to feed, fetch and run, by name."""

    feeds: dict[str, Array]
    fetches: dict[str, str]
    targets: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # Variables whose change is wanted.
    may_merge: bool = False  # Whether it may share one call of the session with other runs.
    taps: Array | None = None  # What the taps' variable holds at the start, in place of -1.


@dataclass
class Job:
    """All that the worker needs to load one graph and make some runs of it."""

    graph: bytes
    checkpoint: str
    variables: dict[str, Stored]
    initializers: list[str]
    assets: dict[str, str]
    runs: list[Run]
    is_optimized: bool
    taps: tuple[int, int] | None = None  # The shape of the variable in which taps record.
    is_nudged: bool = False  # Whether trained variables start a few last bits off, which changes every rounding.
    has_draws: bool = False  # Whether an op draws random numbers, or data, from a state of its own.
    is_cpu_only: bool = False


@dataclass(frozen=True)
class Outcome(Results):
    """The results of one run, with what its taps recorded."""

    taps: Array | None = None
    is_stalled: bool = False  # Whether a training step was skipped even at its smallest scale.


@contextmanager
def failures(*others: type[Exception]) -> Iterator[None]:
    """Turn TensorFlow's errors, and those of these other types, into RunFailed or NoKernel with a one-line cause."""
    try:
        yield
    except (tf.errors.OpError, ValueError, TypeError, KeyError, MemoryError, *others) as error:
        print(error, file=sys.stderr)
        text = re.sub(r"\{\{function_node [^}]*\}\} *", "", str(getattr(error, "message", error)))
        nodes = re.findall(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)", text)
        lines = [
            line.strip()
            for line in text.splitlines()
            if line.strip() and not line.startswith(("Graph ex", "Detected at"))
        ]
        cause = next((line for line in lines if not line.startswith(("Node:", "File", "[[", "<stack"))), "an error")
        place = f" (at {max(nodes[0])})" if nodes else ""
        if _NO_KERNEL.search(text):
            cause = cause.partition(" used by ")[0]
            raise NoKernel(f"this machine has no kernel for one of its ops: {cause[:300]}{place}") from None
        raise RunFailed(f"{cause[:300]}{place}") from None


class LoadedJob:
    """A session with a job's graph imported and its variables set. `stack` closes it."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0} if job.is_cpu_only else {})
        config.gpu_options.allow_growth = True
        if not job.is_optimized:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
            # Starting a called function with thousands of taps takes six times as long as inlining it.
            config.graph_options.optimizer_options.do_function_inlining = True
        self._job, self._config = job, config
        self._skips, self._scales, self._streaks = (
            [name for name in job.variables if f"mprewrite/{role}" in name]
            for role in ("skipped_steps", "loss_scale", "good_steps")
        )
        may_skip = bool(self._skips)
        cursors = (name for name, stored in job.variables.items() if stored.is_cursor and "mprewrite/" not in name)
        self._cursors = list(cursors) if may_skip else []
        self._may_rewind = may_skip and job.has_draws
        self._history: list[Run] = []  # The runs made so far, if it may rewind.
        self._first_of_kind: dict[str, Run] = {}
        self._feeds: dict[Any, Any] = dict(job.assets)
        self._resets: dict[str, list[Any]] = {}
        self._sources: dict[str, Any] = {}  # The tensor that each variable's reset assigns.
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(GraphDef.FromString(job.graph), name="")
            # Ops are added before the first run if they can be: a session takes in the whole graph again for any more.
            unstored = [name for name, stored in job.variables.items() if not stored.key and stored.value is None]
            trained = dict.fromkeys(name for run in job.runs for name in run.updated)
            read = dict.fromkeys([*unstored, *trained, *self._skips, *self._scales, *self._cursors])
            self._reads = {name: _read(graph.get_operation_by_name(job.variables[name].handles[0])) for name in read}
            self._nudges = {
                name: _assign(graph.get_operation_by_name(name), self._reads[name] * _NUDGE)
                for name in (trained if job.is_nudged else ())
            }
            if job.taps:
                with tf.device("/device:CPU:0"):
                    taps = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=job.taps, shared_name=TAPS)
                    self._first_taps = tf.fill(job.taps, -1.0)
                    self._clear_taps = tf.raw_ops.AssignVariableOp(resource=taps, value=self._first_taps)
                    self._taps = _read(taps.op)
            self.session = tf.compat.v1.Session(config=config)
            stack.callback(lambda: self.session.close())  # A rewind replaces it.
            self._load([name for name, stored in job.variables.items() if stored.key or stored.value is not None])
            for name in unstored:
                self.session.run(job.variables[name].initializers, job.assets)
            self.drawn = self.session.run({name: self._reads[name] for name in unstored})
            for name, value in self.drawn.items():
                job.variables[name].value = value
            self._load(unstored)
            self.session.run(job.initializers, job.assets)

    def _load(self, names: list[str]) -> None:
        graph, strings = self.session.graph, cache(tf.constant)
        for name in names:
            stored = self._job.variables[name]
            if stored.value is None:
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=strings(self._job.checkpoint),
                    tensor_names=[stored.key],
                    shape_and_slices=strings((stored.slice_spec,)),
                    dtypes=[stored.stored_dtype],
                )
            else:
                value = tf.compat.v1.placeholder(tf.as_dtype(np.asarray(stored.value).dtype))
                self._feeds[value] = stored.value
            value = value if stored.factor is None else tf.cast(value, tf.float32) * stored.factor
            self._sources[name] = value
            self._resets[name] = [_assign(graph.get_operation_by_name(handle), value) for handle in stored.handles]
        self.session.run([self._resets[name] for name in names], self._feeds)

    def run(self, run: Run) -> Outcome:
        """Make one run, and put the trained variables back.

        A skipped training step is repeated from the same start, for as long as the loss scale still falls.
        """
        cursors, drew_too_often = self._values(self._cursors), False
        for _ in range(_MOST_SKIPS):
            scales = self._values(self._scales)
            outcome = self._attempt(run)
            if outcome.is_stalled and self._values(self._scales) != scales:
                drew_too_often = True
            elif drew_too_often and self._may_rewind:
                self._rewind_draws()
                drew_too_often = False
            else:
                break
            self._set(cursors)
        if self._may_rewind:  # Runs with the same shapes draw as many numbers, so the first stands for the rest.
            kind = repr((run.fetches, run.targets, {name: np.shape(array) for name, array in run.feeds.items()}))
            self._history.append(self._first_of_kind.setdefault(kind, run))
        return outcome

    def _attempt(self, run: Run) -> Outcome:
        watched = {name: self._reads[name] for name in run.updated}
        if self._nudges and watched:
            self.session.run([self._nudges[name] for name in watched])
        skipped, before = self._values(self._skips), self._values(watched)
        if self._job.taps:
            self.session.run(self._clear_taps, {} if run.taps is None else {self._first_taps: run.taps})
        outputs, _ = self.session.run([run.fetches, run.targets], run.feeds)
        after = self.session.run(watched) if watched else {}
        changes = {n: Change.between(before[n], after[n]) for n in watched if after[n].shape == before[n].shape}
        if watched:  # With no streak of good steps the scale never grows, so few steps are skipped.
            self.session.run([self._resets[name] for name in (*watched, *self._streaks)], self._feeds)
        taps = self.session.run(self._taps) if self._job.taps else None
        is_skipped = self._values(self._skips) != skipped
        return Outcome({name: np.asarray(value) for name, value in outputs.items()}, changes, taps, is_skipped)

    def _rewind_draws(self) -> None:
        """Put the random ops back to where this run found them. Only a new session resets their kernels."""
        scales = self._values(self._scales)
        self.session.close()
        self.session = tf.compat.v1.Session(graph=self.session.graph, config=self._config)
        self.session.run(list(self._resets.values()), self._feeds)
        self.session.run(self._job.initializers, self._job.assets)
        self._set(scales)
        for earlier in self._history:
            self._attempt(earlier)

    def _values(self, names: Iterable[str]) -> dict[str, Array]:
        reads = {name: self._reads[name] for name in names}
        return copy.deepcopy(self.session.run(reads)) if reads else {}  # A fetched array may share its memory.

    def _set(self, values: dict[str, Array]) -> None:
        if values:
            feeds = {self._sources[name]: value for name, value in values.items()}
            self.session.run([self._resets[name] for name in values], feeds)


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


def _groups(runs: list[Run]) -> list[list[int]]:
    """The runs' positions, in groups that agree on every tensor that they feed."""
    groups: list[list[int]] = []
    mergeable: list[tuple[list[int], dict[str, Array]]] = []
    for i, run in enumerate(runs):
        for group, feeds in mergeable if run.may_merge else ():
            if all(np.array_equal(feeds[tensor], array) for tensor, array in run.feeds.items() if tensor in feeds):
                group.append(i)
                feeds.update(run.feeds)
                break
        else:
            groups.append([i])
            # No run may move ahead of one that writes.
            mergeable = [*mergeable, (groups[-1], dict(run.feeds))] if run.may_merge else []
    return groups


def _run_together(runs: list[Run], make: Callable[[Run], Outcome]) -> list[Outcome | RunFailed]:
    """Make all the runs in one call. If that fails, halve them until those at fault stand alone."""
    fetches = {f"{i}/{name}": tensor for i, run in enumerate(runs) for name, tensor in run.fetches.items()}
    feeds = {tensor: array for run in runs for tensor, array in run.feeds.items()}
    try:
        with failures():
            merged = make(replace(runs[0], feeds=feeds, fetches=fetches))
    except RunFailed as failure:
        middle = len(runs) // 2
        return [*_run_together(runs[:middle], make), *_run_together(runs[middle:], make)] if middle else [failure]
    return [
        replace(merged, outputs={name: merged.outputs[f"{i}/{name}"] for name in run.fetches})
        for i, run in enumerate(runs)
    ]


def run_all(runs: list[Run], make: Callable[[Run], Outcome]) -> list[Outcome | RunFailed]:
    """Return each run's outcome, from as few calls of `make` as the runs allow."""
    outcomes: dict[int, Outcome | RunFailed] = {}
    for group in _groups(runs):
        outcomes.update(zip(group, _run_together([runs[i] for i in group], make), strict=True))
    return [outcomes[i] for i in range(len(runs))]


def execute(job: Job) -> tuple[list[Outcome | RunFailed], dict[str, Array]]:
    """Each run's outcome, and the values that initializers drew, so that another job can start from the same."""
    with ExitStack() as stack, failures():
        loaded = LoadedJob(job, stack)
        return run_all(job.runs, loaded.run), loaded.drawn


_HELD: dict[int, tuple[LoadedJob, Run, ExitStack]] = {}


def hold(key: int, job: Job) -> None:
    """Keep a job with one run loaded, in place of whatever the key held, so that batches can stream through it."""
    release(key)
    with ExitStack() as stack, failures():
        _HELD[key] = LoadedJob(job, stack), job.runs[0], stack.pop_all()


def run_held(key: int, feeds: dict[str, Array], taps: Array | None = None) -> Outcome:
    """Make the held job's run with these inputs."""
    loaded, run, _ = _HELD[key]
    with failures():
        return loaded.run(replace(run, feeds=feeds, taps=taps))


def release(key: int) -> None:
    if key in _HELD:
        _HELD.pop(key)[2].close()


def device_name() -> str:
    """The device on which sessions here run what they can."""
    gpus = tf.config.list_physical_devices("GPU")
    return f"GPU ({tf.config.experimental.get_device_details(gpus[0]).get('device_name')})" if gpus else "CPU"
