"""Finding the ops of a layer's backward pass by what they compute.

The layer's new spelling and the graph both run on samples. A tensor of the graph that comes out equal to a result or
a gradient of the new spelling can be taken from that instead. So the old backward pass needs no pattern.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mprewrite import ops
from mprewrite.analysis.flow import carries_numbers
from mprewrite.analysis.training.linearity import linearity
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Node, Shape, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops.schema import Math
from mprewrite.passes.fusing.editor import StepEditor
from mprewrite.passes.fusing.sampler import Sampler
from mprewrite.passes.fusing.samples import Sample, random_sample, run_op
from mprewrite.passes.fusing.spelling import Layer, on_samples

_FREE_SIZES = (37, 41, 43, 47, 53, 59, 61, 67)  # For the sizes that a graph leaves open.
_SUMS = ops.computing(Math.ADD, Math.SUBTRACT)
_MOST_TERMS, _LONGEST_LEAD, _MOST_UNUSED = 7, 8, 32


@dataclass
class Backward:
    """One backward pass through the layer. Its tensors are listed with the number of the gradient that they equal."""

    given: Value  # The gradient of the layer's output.
    sampler: Sampler
    equal: dict[Value, int]
    sums: dict[tuple[Use, ...], int]  # Terms of an AddN that has others too, such as those of a residual connection.

    @property
    def found(self) -> int:
        return len({*self.equal.values(), *self.sums.values()})


def region_of(layer: Layer, editor: StepEditor) -> Region | None:
    """Return the ops of a layer and its backward passes, unless something else needs a large tensor inside them."""
    behind_weights = closure((weight.node for weight in layer.operands[1:]), Node.predecessors)
    if any(value.node in behind_weights for value in layer.inner):  # As in batch renormalization.
        return None
    shapes = [editor.shapes.of(value) for value in layer.operands]
    if any(shape is None or 0 in shape or len(shape) > len(_FREE_SIZES) for shape in shapes):
        return None
    with np.errstate(all="ignore"):
        region = Region(layer, [shape or () for shape in shapes], editor)
        return region if region.is_replaceable() else None


class Region:
    """The ops that compute a layer and its gradients (`members`).

    `results` has the old tensors that equal the new output or a statistic, each with its number. Of the members,
    `needed` are those that something else reads, with all that they need but for what is replaced.
    """

    def __init__(self, layer: Layer, shapes: list[Shape], editor: StepEditor) -> None:
        self.layer, self._editor, self.end = layer, editor, layer.inner[0]
        self._generator = np.random.default_rng(0)
        sizes = (tuple(_FREE_SIZES[axis] if size < 0 else size for axis, size in enumerate(each)) for each in shapes)
        samples = [random_sample(shape, self._generator) for shape in sizes]
        self._spelled, self._shape = layer.spell(on_samples, samples), samples[0].shape
        self._forward = Sampler(editor, dict(zip(layer.operands, samples, strict=True)), layer.inner)
        around = self._forward.spread([layer.operands[0]], stop=self.end)
        self.results = self._equal([self.end, *self._before_epsilon()], self._forward, self._spelled.results)
        self.backwards = self._backward_passes(around) if self.results.get(self.end) == 0 else []
        self._replaced = {*self.results, *(value for each in self.backwards for value in each.equal)}
        self._cut = {use for each in self.backwards for terms in each.sums for use in terms}
        self.members = self._find_members()
        self.needed = closure(filter(self._is_seen_outside, self.members), self._needs)

    def _before_epsilon(self) -> list[Value]:
        """Return the inner tensors to which nothing was added. On samples, a variance hardly differs with epsilon."""
        own = {self.layer.operands[0], *self.layer.inner}
        shifted = (value for value in own if value.node.op in _SUMS and not own.issuperset(value.node.inputs))
        later = closure(
            (value for value in shifted if value is not self.layer.operands[0]),
            lambda value: (each for use in value.uses for each in use.node.outputs if each in own),
        )
        return [value for value in self.layer.inner if value not in later]

    def _find_members(self) -> dict[Node, None]:
        """Return the sampled ops, with TF1's gates between them, and the unused ops that read them."""
        given = {*self.layer.operands, *(each.given for each in self.backwards)}
        samplers = (self._forward, *(each.sampler for each in self.backwards))
        members = dict.fromkeys(value.node for sampler in samplers for value in sampler.samples if value not in given)
        gates = [user for node in members for user in node.control_users if user.op == "NoOp"]
        members |= {gate: None for gate in gates if any(user in members for user in gate.control_users)}
        for reader in dict.fromkeys(reader for node in members for reader in node.successors()):
            members |= dict.fromkeys(self._unused_from(reader, members))
        return members

    def _unused_from(self, start: Node, members: dict[Node, None]) -> list[Node]:
        """Return the ops from `start` on if they lead nowhere, as a constant's gradient does, and otherwise none."""
        found = [] if start in members else [start]
        for node in found:  # Grows as it is walked.
            may_be_wanted = node.is_public and not looks_backward(node)
            if len(found) > _MOST_UNUSED or may_be_wanted or not self._editor.is_disposable(node):
                return []
            found += [each for each in dict.fromkeys(node.successors()) if each not in members and each not in found]
        return found

    def _equal(self, values: list[Value], sampler: Sampler, wanted: list[Sample]) -> dict[Value, int]:
        """Return those of the tensors that equal a wanted one, each with its number."""
        found = {}
        for value in values:
            sample = sampler.of(value)
            for number, target in enumerate(wanted if sample and value.dtype == FLOAT32 else ()):
                can_be_shaped = sample and (sample.shape == target.shape or self.stated_shape(value) is not None)
                if sample and can_be_shaped and target.equals(sample):
                    found[value] = number
        return found

    def stated_shape(self, value: Value) -> Shape | None:
        shape = self._editor.shapes.of(value)
        return shape if shape is not None and -1 not in shape else None

    def _backward_passes(self, around: list[Value]) -> list[Backward]:
        passes: list[Backward] = []
        products = (use.node for value in around if value is not self.end for use in value.uses if use.node.op == "Mul")
        for start in dict.fromkeys(value for node in products for value in node.inputs):
            if not any(start in each.sampler.gradients for each in passes) and (best := self._best_pass(start)):
                overlapping = [each for each in passes if each.given in best.sampler.gradients]
                if all(best.found > each.found for each in overlapping):
                    passes = [each for each in passes if each not in overlapping] + [best]
        return passes

    def _best_pass(self, start: Value) -> Backward | None:
        """Try a tensor, and then each one that leads to it, as the output's gradient. The nearest that will do wins."""
        best = None
        for given in itertools.islice(self._leading_to(start), _LONGEST_LEAD):
            attempt = self._attempt(given)
            if attempt.found > (best.found if best else 0):
                best = attempt
            if attempt.found == len(self.layer.operands):
                break
        return best

    def _leading_to(self, value: Value) -> Iterator[Value]:
        unknown = [] if self._forward.of(value) else [value]
        while len(unknown) == 1 and self._has_input_shape(unknown[0]):
            yield unknown[0]
            node = unknown[0].node
            unknown = [each for each in node.inputs if not self._forward.of(each)] if linearity(node) else []

    def _has_input_shape(self, value: Value) -> bool:
        shape = self._editor.shapes.of(value)
        if shape is None or len(shape) != len(self._shape):
            return shape is None
        stated = self._editor.shapes.of(self.layer.operands[0]) or ()
        return all(size == full or -1 in (size, full) for size, full in zip(shape, stated, strict=True))

    def _attempt(self, given: Value) -> Backward:
        sample = random_sample(self._shape, self._generator)
        sampler, wanted = self._forward.with_gradient(given, sample), self._spelled.gradients(on_samples, sample)
        gradients = [value for value in sampler.spread([given]) if value in sampler.gradients]
        equal = self._equal(gradients[1:], sampler, wanted)
        for value in self._offsets_of_others(equal, sampler):
            del equal[value]
        totals = dict.fromkeys(use.node for value in gradients for use in value.uses if use.node.op == "AddN")
        sums: dict[tuple[Use, ...], int] = {}
        for total in (total for total in totals if total.output not in equal):
            terms = [use for use in total.reads() if use.value in sampler.gradients and use.value not in equal]
            sums |= dict(itertools.islice(_matching_sums(terms, sampler, wanted), 1))
        return Backward(given, sampler, equal, sums)

    def _offsets_of_others(self, equal: dict[Value, int], sampler: Sampler) -> list[Value]:
        """Return the equal tensors that another layer's backward ops read, which must stay for it to be found.

        Two norms whose outputs are added have the same gradient for their offsets.
        """

        def sources(value: Value) -> list[Value]:
            return [use.value for use in value.node.reads() if carries_numbers(use) and value in sampler.gradients]

        def is_read_by_another(value: Value) -> bool:
            products = (use.node for use in value.uses if use.node.op == "Mul" and looks_backward(use.node))
            return any(product.output not in sampler.samples for product in products)

        x_and_inner = {self.layer.operands[0], *self.layer.inner}
        shared = (closure([value], sources) for value in sampler.gradients if is_read_by_another(value))
        behind = {value for each in shared if x_and_inner.isdisjoint(each) for value in each}
        return [value for value in equal if value in behind]

    def _is_seen_outside(self, node: Node) -> bool:
        uses = (use for value in node.outputs for use in value.uses if use not in self._cut)
        readers = [*(use.node for use in uses), *node.control_users]
        is_read = any(each not in self.members and each not in self._editor.retired for each in readers)
        return is_read or self._editor.is_named(node)

    def _needs(self, node: Node) -> Iterator[Node]:
        if not (node.outputs and node.output in self._replaced):
            sources = (use.value.node for use in node.reads() if use not in self._cut)
            yield from (each for each in (*sources, *node.controls) if each in self.members)

    def goes(self, node: Node) -> bool:
        return node not in self.needed or not self._replaced.isdisjoint(node.outputs)

    def is_replaceable(self) -> bool:
        """Return whether the old layer's large tensors would all go, and no op that goes is the user's to choose."""
        kept = (value for value in self.layer.inner if value.node in self.needed and value not in self._replaced)
        x, samples = self._forward.samples[self.layer.operands[0]], filter(None, map(self._forward.of, kept))
        is_kept = any(sample.shape == x.shape and not x.equals(sample) for sample in samples)  # A copy of x may stay.
        is_selected = any(self._editor.is_selected(node) for node in filter(self.goes, self.members))
        return self.results.get(self.end) == 0 and not is_kept and not is_selected


def _matching_sums(terms: list[Use], sampler: Sampler, wanted: list[Sample]) -> Iterator[tuple[tuple[Use, ...], int]]:
    """Yield the sets of terms that add up to a wanted tensor, the largest first, each with that tensor's number."""
    for count in range(len(terms), 1, -1) if len(terms) <= _MOST_TERMS else ():
        for part in itertools.combinations(terms, count):
            samples = [sampler.samples[use.value] for use in part]
            total = run_op("AddN", samples)
            for number, each in enumerate(wanted):
                if each.shape == total.shape and each.equals(total) and not any(s.is_lost_in(total) for s in samples):
                    yield part, number
