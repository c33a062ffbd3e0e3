"""The last check: do the files that were written give, through TensorFlow's loaders, what was verified in memory?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from mprewrite import ops
from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.compiled import CLUSTER_ATTR
from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.methods import saved_methods
from mprewrite.edit.methods import exposed_methods
from mprewrite.errors import CannotRun, ModelError, NoKernel, PastLimit, RunFailed
from mprewrite.formats.checkpoints import has_wildcard
from mprewrite.formats.locating import Kind, Source
from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import Node, Program
from mprewrite.ir.model import Model
from mprewrite.judging import distances
from mprewrite.report import Finding
from mprewrite.runtime.jobs import mergeable
from mprewrite.runtime.loaders import Call, Loading, Outputs, all_at_once, as_object, in_session
from mprewrite.runtime.loading_safety import LoadingGuard
from mprewrite.runtime.machine import PROBE_SECONDS, SAMPLE_SECONDS
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.trials import Trial
from mprewrite.runtime.worker import Worker

_SESSION, _OBJECT = "a session", "tf.saved_model.load"
# The loaders fuse ops differently, so they round differently.
_ROUNDING, TIMES_OWN_ERROR = 0.02, 3
_MOST_FLIPS, _FEWEST_LABELS = 0.5, 8
_LOADING_SECONDS, _SECONDS_PER_NODE, _SECONDS_PER_BYTE = 120, 0.01, 1e-7
_LARGEST_LOADED_TWICE = 2**30
_COPIES_OF_A_CONSTANT = 20  # That loading a graph makes.
_FEW_SIGNATURES, _MOST_NODES_VISITED = 16, 200_000


@dataclass(frozen=True)
class Replay:
    """One batch that verification ran, with what float32 and the result gave."""

    trial: Trial
    expected: Outcome
    actual: Outcome
    errors: Mapping[str, float]  # Of each output that was judged, by its label.
    is_emulated: bool  # Whether the result is for a GPU that this machine lacks, so that a real run may go wrong.

    def difference(self, known: Outcome, outputs: Outputs) -> str:
        """Return how a loader's outputs differ from those known by more than rounding, or "" if they do not."""
        endpoint = self.trial.endpoint
        for name, array in outputs.items():
            if (label := f"{endpoint.name}/{name}") in self.errors and name not in endpoint.ranked:
                limit = max(_ROUNDING, TIMES_OWN_ERROR * self.errors[label])
                if (error := rerun_error(known.outputs[name], array)) > limit:
                    return f"{label} is off by {error:.2g}"
        return ""


_Known = Callable[[Replay], Outcome]  # What a loader should give.


def rerun_error(known: Array, array: Array) -> float:
    """Return the error of an output. Near-ties may flip labels, and change how many items pass a threshold."""
    error = distances.error([(distances.widened(known), distances.widened(array))])
    has_few_flips = not distances.is_float(known) and (error < _MOST_FLIPS or known.size < _FEWEST_LABELS)
    return 0.0 if has_few_flips or np.shape(known) != np.shape(array) else error


@dataclass(frozen=True)
class _Plan:
    """What one loader is to do with one meta graph."""

    loader: str
    program: int
    tags: list[str]
    calls: list[tuple[Call, Replay, bool]]  # With whether the call's outputs are repeatable.

    def loading(self, source: Source) -> Loading:
        load = in_session if self.loader == _SESSION else as_object
        return partial(load, source, self.tags, [call for call, _, _ in self.calls])

    def faults(self, results: list[Outputs | RunFailed], known: _Known) -> dict[Endpoint | None, str]:
        """Return what went wrong at each endpoint."""
        faults: dict[Endpoint | None, str] = {}
        for (call, replay, is_repeatable), result in zip(self.calls, results, strict=True):
            if not isinstance(result, RunFailed):
                faults[call.endpoint] = replay.difference(known(replay), result) if is_repeatable else ""
            elif not isinstance(result, NoKernel):
                faults[call.endpoint] = f"{call.endpoint.name} fails: {result}"
        return {endpoint: fault for endpoint, fault in faults.items() if fault}


class WrittenCheck:
    """Plans the loaders' runs from the result in memory, and makes them once its files are there."""

    def __init__(self, result: Analyses, source: Source, replays: list[Replay], worker: Worker) -> None:
        self._source, self._worker = source, worker
        self._is_compiled = any(CLUSTER_ATTR in node.proto.attr for node in result.model.nodes())
        self._plans: list[_Plan] = []
        self._findings: list[Finding] = []
        nodes = sum(len(graph.nodes) for graph in result.model.graphs())
        size = sum(file.stat().st_size for file in source.files())
        constants = sum(node.constant.ByteSize() for node in result.model.nodes() if node.constant is not None)
        self._size = size + _COPIES_OF_A_CONSTANT * constants
        self._seconds: float = _LOADING_SECONDS + round(_SECONDS_PER_NODE * nodes + _SECONDS_PER_BYTE * self._size)
        self._seconds += sum(SAMPLE_SECONDS if replay.trial.is_sample else PROBE_SECONDS for replay in replays)
        for index, program in enumerate(result.flow.model.programs):
            own = [replay for replay in replays if replay.trial.endpoint.program == index]
            needed = {replay.trial.endpoint: replay.trial.endpoint.nodes(program) for replay in own}
            for loader in (_SESSION, _OBJECT) if source.kind is Kind.SAVED_MODEL else (_SESSION,):
                calls = list(_calls(loader, program, own, needed))
                plan = _Plan(loader, index, list(program.meta.meta_info_def.tags), calls)
                try:
                    self._guard(result, plan)
                    self._plans.append(plan)
                except CannotRun as reason:
                    detail = f"was not tried with {loader}, as {reason}"
                    self._findings.append(Finding("verify", "not-loaded", "the result", detail))

    def _guard(self, analyses: Analyses, plan: _Plan) -> None:
        program = analyses.flow.model.programs[plan.program]
        guard = LoadingGuard(analyses.flow, analyses.use, program, self._source.folder)
        if plan.loader == _SESSION:
            return guard.check_session()
        _refuse_slow_import(program)
        paths = {call.method.path if call.method else ("signatures", call.endpoint.name) for call, _, _ in plan.calls}
        methods = saved_methods(program.meta.object_graph_def)
        return guard.check_object(method.function for method in methods if method.path in paths)

    def run(self, written: Source, original: Model) -> list[Finding]:
        """Return a warning for each loader that fails on the input too. Raise ModelError if only the result fails."""
        if written.checkpoint and has_wildcard(written.checkpoint):
            detail = "cannot be loaded from this path, as TensorFlow takes [, * and ? for wildcards; rename the folder"
            return [Finding("verify", "warning", "the result", detail)]
        if self._holds_at_once(written):
            return self._findings
        for plan in self._plans:
            try:
                if faults := self._faults(plan, written, attrgetter("actual")):
                    self._blame(faults, plan, original)
            except PastLimit as reason:
                self._warn(f"was not checked with {plan.loader}: {reason}")
        return self._findings

    def _blame(self, faults: dict[Endpoint | None, str], plan: _Plan, original: Model) -> None:
        """Give the loader the input too. Raise ModelError for a fault that the input does not share."""
        try:
            self._guard(Analyses(original), plan)
        except CannotRun:
            inherited = {}
        else:
            inherited = self._faults(plan, self._source, attrgetter("expected"))
        new = [fault for name, fault in faults.items() if name not in inherited and None not in inherited]
        if new and not any(replay.is_emulated for _, replay, _ in plan.calls):
            flags = "--no-xla" if self._is_compiled else "--weights float32 or --skip simplify"
            raise ModelError(
                f"The result was not written, because with {plan.loader} {new[0]}, which the input does not do. "
                f"Try {flags}, and please report this."
            )
        # The other formats leave it to their users to run initializers.
        if inherited and self._source.kind is Kind.SAVED_MODEL:
            fault = next(iter(inherited.values()))
            if "Could not find variable" in fault:
                fault = f"{fault.partition('. ')[0]}. If it is a Keras 3 model, save it with model.export"
            self._warn(f"goes wrong with {plan.loader}, as the input does: {fault}")

    def _warn(self, detail: str) -> None:
        self._findings.append(Finding("verify", "warning", "the result", detail))

    def _holds_at_once(self, written: Source) -> bool:
        """Whether both loaders of a single meta graph pass at once. If not, each is tried alone to see why."""
        plans = self._plans
        if [plan.program for plan in plans] != [0, 0] or self._size > _LARGEST_LOADED_TWICE:
            return False
        try:
            results = self._worker.call(self._seconds, all_at_once, [plan.loading(written) for plan in plans])
        except CannotRun:
            return False
        return not any(plan.faults(each, attrgetter("actual")) for plan, each in zip(plans, results, strict=True))

    def _faults(self, plan: _Plan, source: Source, known: _Known) -> dict[Endpoint | None, str]:
        """Return what goes wrong at each endpoint, or under None what goes wrong before any is called."""
        try:
            return plan.faults(self._worker.call(self._seconds, plan.loading(source)), known)
        except NoKernel:
            return {}
        except PastLimit:
            raise
        except CannotRun as reason:
            return {None: f"loading fails: {reason}"}


def _refuse_slow_import(program: Program) -> None:
    """Raise CannotRun for a TensorFlow 1 model that tf.saved_model.load would take very long over."""
    count = len(program.meta.signature_def)
    is_many = count > _FEW_SIGNATURES and count * len(program.main.nodes) > _MOST_NODES_VISITED
    if is_many and not program.meta.HasField("object_graph_def"):
        raise CannotRun(f"that goes over the whole graph for each of its {count} signatures")


def _calls(
    loader: str, program: Program, replays: list[Replay], needed: dict[Endpoint, dict[Node, None]]
) -> Iterator[tuple[Call, Replay, bool]]:
    """Yield the calls that a loader can make, each with whether its outputs are repeatable."""
    methods, has_written = exposed_methods(program), False
    may_merge = mergeable(needed, program) if loader == _SESSION else set()
    for replay in replays:
        endpoint, batch = replay.trial.endpoint, replay.trial.batch
        draws = any(ops.is_random(node.op) for node in needed[endpoint])
        is_repeatable = not (has_written or draws or endpoint.updated)
        has_written |= bool(endpoint.writes)
        if (method := methods.get(endpoint.name)) and loader == _OBJECT:
            yield Call(endpoint, batch, method), replay, is_repeatable
        elif not method and (loader == _SESSION or _is_dense_signature(endpoint, program)):
            yield Call(endpoint, batch, may_merge=endpoint in may_merge), replay, is_repeatable


def _is_dense_signature(endpoint: Endpoint, program: Program) -> bool:
    stated = program.meta.signature_def.get(endpoint.name)
    return stated is not None and all(info.name for info in (*stated.inputs.values(), *stated.outputs.values()))
