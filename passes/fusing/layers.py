"""Finding a training step's layers through the idioms, in a view that leaves out their backward ops."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from mprewrite import ops
from mprewrite.analysis.constants import MOST_AXES
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.idioms.gelus import gelus_at
from mprewrite.idioms.norms import Norm, norms_at
from mprewrite.idioms.swishes import swishes_at
from mprewrite.idioms.view import Kind, Step
from mprewrite.ir.dtypes import FLOAT32, WIDE_INTEGERS, Array
from mprewrite.ir.graph import Graph, Node, Use, Value
from mprewrite.ir.tensors import constant_array
from mprewrite.ops.schema import Math
from mprewrite.passes.fusing.activations import Gated
from mprewrite.passes.fusing.norms import Normalized
from mprewrite.passes.fusing.spelling import Layer
from mprewrite.passes.simplify.editor import Editor
from mprewrite.passes.simplify.view import Constants, TensorFlowView

_OWN_NUMBERS = ops.MATMULS | ops.STORED | ops.LOOKUPS | ops.FUSED_NORMS | ops.computing(Math.RANDOM, Math.SHAPE)


def layers_in(editor: Editor, graphs: Container[Graph]) -> Iterator[list[Layer]]:
    """Yield each layer, as the ways to say where it starts and ends. The one to try first comes first."""
    view = _ForwardView(editor, Literals(editor))
    for call in view.steps(Kind.POWER, Kind.ERF, Kind.ERFC, Kind.TANH, Kind.SIGMOID):
        node = call.result.node
        if node.graph in graphs and not looks_backward(node) and (forms := _forms(view, call, editor)):
            yield forms


def _forms(view: _ForwardView, call: Step[Value], editor: Editor) -> list[Layer]:
    if call.kind is Kind.POWER:
        norms = filter(None, (_normalized(norm, editor) for norm in norms_at(view, call, is_shared=True)))
        return [*sorted(norms, key=lambda norm: (norm.kind != "batch norm", -len(norm.operands)))]
    gelus = (gelu for gelu in gelus_at(view, call, is_shared=True) if gelu.is_one(gelu.scale * gelu.stretch))
    return [*map(Gated.of_gelu, gelus), *map(Gated.of_swish, swishes_at(view, call, is_shared=True))]


def _normalized(norm: Norm[Value], editor: Editor) -> Normalized | None:
    layer = Normalized.of(norm, editor.shapes)
    return layer and replace(layer, may_fuse=layer.kind == "batch norm" and _is_computed(norm.x, editor.flow))


def _is_computed(value: Value, flow: Flow) -> bool:
    """Return whether every input reaches the tensor through a matmul, and so cannot give it a huge offset."""

    def passes(use: Use) -> bool:
        return carries_numbers(use) and use.node.op not in _OWN_NUMBERS

    ends = (each for each in flow.upstream([value], passes) if not any(map(carries_numbers, flow.sources(each))))
    return all(each.node.op in _OWN_NUMBERS for each in ends)


class Literals(Constants):
    """The small constants that a graph states. A variable is never one, as the step may train it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def of(self, value: Value) -> Array | None:
        node = self._editor.source(value).node
        if node.op == "Cast" and value.dtype == FLOAT32 and (array := self.of(node.inputs[0])) is not None:
            return array.astype(np.float32)
        is_small = node.op == "Const" and math.prod(node.output.shape or ()) <= MOST_AXES
        is_number = value.dtype == FLOAT32 or value.dtype in WIDE_INTEGERS
        return constant_array(node) if is_small and is_number and not self._editor.is_fed(node) else None


class _ForwardView(TensorFlowView):
    """Takes no notice of how a statistic is laid out, so a match must be checked on samples."""

    def producer(self, value: Value) -> Step[Value] | None:
        step = super().producer(value)
        if step and step.kind is Kind.RESHAPE:
            shape = self._editor.shapes.of(value)
            is_vector = shape and min(shape) > 0 and math.prod(shape) == max(shape)
            return Step(Kind.COPY, step.operands, value) if is_vector else step
        return step

    def _keeps_axes(self, reduction: Node) -> bool:
        return True

    def readers(self, value: Value) -> list[Value | None]:
        return [reader for reader in super().readers(value) if not (reader and looks_backward(reader.node))]
