"""The made-up inputs on which an ONNX export is checked, with TensorFlow's results for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from mprewrite.analysis.analyses import Analyses
from mprewrite.edit.compilation import drop_compilation
from mprewrite.errors import CannotRun, RunFailed
from mprewrite.inputs.probes import other_ids
from mprewrite.inputs.resizing import stretched, with_edges
from mprewrite.inputs.sizes import Sizes, other_sizes
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.model import Model
from mprewrite.judging.distances import non_finite
from mprewrite.ops import LOOKUPS
from mprewrite.runtime.machine import Machine
from mprewrite.runtime.sessions import Outcome
from mprewrite.runtime.side_by_side import succeeded
from mprewrite.runtime.trials import Result, Trial
from mprewrite.targets.target import Target

_OTHER_SIZES = 2
_MORE_DRAWS = 2
_Run = Callable[[Trial], Result]


@dataclass(frozen=True)
class Case:
    """One batch, the sizes of its free dimensions, and what TensorFlow gives for it."""

    sizes: Sizes
    trial: Trial
    expected: Outcome


class Cases:
    """Makes variations of one batch that a model is known to accept. TensorFlow decides which of them are valid."""

    def __init__(self, model: Model, machine: Machine, target: Target, trial: Trial, outcome: Outcome) -> None:
        self._analyses = Analyses(clone_model(model))
        _refuse_bad_indices(self._analyses.model)
        self._runner = machine.runner(self._analyses, target)
        sizes = {
            (name, axis): size
            for name, given in trial.endpoint.inputs.items()
            for axis, size in enumerate(trial.batch[name].shape)
            if size and (given.shape is None or given.shape[axis] < 0)
        }
        self.known = Case(sizes, trial, outcome)
        self._has_edges = True

    def variations(self) -> list[Case]:
        """Return a case with bright edges at the known sizes, and two at others, as far as the model accepts them."""
        found: list[Case] = []
        # Inputs that exhaust the worker say nothing against the export.
        with suppress(CannotRun), self._loaded() as run:
            found += filter(None, [self._case(run, self.known.sizes)])
            self._has_edges, earlier = bool(found), self.known.sizes
            for _ in range(_OTHER_SIZES):
                if case := self._at_other_sizes(run, earlier):
                    found.append(case)
                    earlier = case.sizes
        return found

    def redrawn(self, case: Case) -> Iterator[Case]:
        """Yield a few cases with the same sizes and other values."""
        drawn: list[Case | None] = []
        with suppress(CannotRun), self._loaded() as run:
            drawn += (self._case(run, case.sizes, 1 + draw) for draw in range(_MORE_DRAWS))
        yield from filter(None, drawn)

    @contextmanager
    def _loaded(self) -> Iterator[_Run]:
        with self._runner.streaming() as run:
            succeeded(run(self.known.trial))  # A model that runs only when compiled raises here, just once.
            yield run

    def _at_other_sizes(self, run: _Run, earlier: Sizes) -> Case | None:
        latest: list[Case] = []

        def accepts(sizes: Sizes) -> bool:
            if case := self._case(run, sizes):
                latest[:] = [case]
            return case is not None

        other_sizes(self.known.sizes, earlier, accepts)
        return latest[0] if latest else None

    def _case(self, run: _Run, sizes: Sizes, seed: int = 0) -> Case | None:
        """Run the model at these sizes. Return nothing if it fails, or if a result is newly empty or not finite."""
        trial = self._trial(sizes, seed)
        if isinstance(outcome := run(trial), RunFailed):
            return None
        pairs = [(self.known.expected.outputs[name], array) for name, array in outcome.outputs.items()]
        is_void = any((old.size and not new.size) or (non_finite(new) and not non_finite(old)) for old, new in pairs)
        return None if is_void else Case(sizes, trial, outcome)

    def _trial(self, sizes: Sizes, seed: int) -> Trial:
        known, random = self.known.trial, np.random.default_rng(seed)
        batch = stretched(known.batch, sizes)
        if self._has_edges:
            # Copies of one row would hide a mix-up of rows, and would be the same in every draw.
            alike = {name for (name, _), size in self.known.sizes.items() if size == 1 or seed}
            for other in other_ids(known.endpoint, batch, self._analyses.flow, self._analyses.use, seed)[:1]:
                batch |= {name: other[name] for name in alike}
            batch = {name: with_edges(array, known.batch[name], random) for name, array in batch.items()}
        return Trial(known.endpoint, batch, is_sample=False)


def _refuse_bad_indices(model: Model) -> None:
    """Run lookups uncompiled and on the CPU. XLA and a GPU let an index pass that lies beyond its table."""
    drop_compilation(model)
    for node in model.nodes():
        if node.op in LOOKUPS:
            node.proto.device = "/device:CPU:0"
