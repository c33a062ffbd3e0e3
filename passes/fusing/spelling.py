"""What a layer's new spelling is, and the two ways to write one out: as nodes, and on samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from mprewrite.analysis.shapes import Shapes
from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import FLOAT32, INT32
from mprewrite.ir.graph import SCOPE, Node, Shape, Value, shape_proto
from mprewrite.passes.fusing.samples import Sample, run_op, sample_of

T = TypeVar("T")


class Write(Protocol[T]):
    def __call__(self, op: str, /, *operands: T | float | Shape, **attrs: Any) -> T:
        """Return the result of an op. A number stands for a float constant, and a tuple for a list of integers."""


@dataclass(frozen=True)
class Spelled(Generic[T]):
    """A layer's forward pass, and how to write its backward pass."""

    results: list[T]  # Its output, and then its statistics, which other ops may read.
    gradients: Callable[[Write[T], T], list[T]]  # From its output's gradient, one for each of its operands.


class Layer(Protocol):
    """A layer that the idioms found, with a shorter spelling."""

    @property
    def kind(self) -> str:
        """What reports call it."""

    @property
    def operands(self) -> tuple[Value, ...]:
        """Its input, and then its weights."""

    @property
    def inner(self) -> tuple[Value, ...]:
        """Its tensors, from its output back to the first after its input."""

    def spell(self, write: Write[T], operands: list[T]) -> Spelled[T]:
        """Write it as arithmetic."""

    def build(self, write: NodeWriter) -> Spelled[Value]:
        """Write the same in its fastest form."""


def on_samples(op: str, /, *operands: Sample | float | Shape, **attrs: Any) -> Sample:
    """Write an op by computing its result."""

    def sample(operand: float | Shape) -> Sample:
        return sample_of(np.array(operand, np.int64 if isinstance(operand, tuple) else np.float64))

    samples = [each if isinstance(each, Sample) else sample(each) for each in operands]
    return run_op(op, samples, attrs.get("keep_dims", False))


@dataclass(frozen=True)
class NodeWriter:
    """Writes an op by adding a node, which states its shape for the planner."""

    builder: Builder
    shapes: Shapes
    origin: str = ""  # The scope under which reports and analyses know the nodes, if not the builder's.

    @classmethod
    def beside(cls, node: Node, shapes: Shapes) -> NodeWriter:
        scope = node.origin.removeprefix(f"{SCOPE}/").rpartition("/")[0]
        return cls(replace(Builder.beside(node), scope=f"{SCOPE}/{scope}".rstrip("/")), shapes)

    def for_gradients(self) -> NodeWriter:
        """Return a writer whose nodes are known to belong to a backward pass."""
        layer = self.builder.scope.removeprefix(SCOPE)
        return NodeWriter(replace(self.builder, scope=f"{SCOPE}/gradients{layer}"), self.shapes, f"gradients{layer}")

    def node(self, op: str, /, *operands: Value | float | Shape, **attrs: Any) -> Node:
        builder = self.builder
        values = (
            each if isinstance(each, Value) else builder.constant(each, INT32 if isinstance(each, tuple) else FLOAT32)
            for each in operands
        )
        node = builder.node(op, *values, **attrs)
        if self.origin:
            node.origin = self.origin + node.name.removeprefix(builder.scope)
        stated = [shape_proto(self.shapes.of(value)) for value in node.outputs]
        node.proto.attr["_output_shapes"].list.shape.extend(stated)
        return node

    def __call__(self, op: str, /, *operands: Value | float | Shape, **attrs: Any) -> Value:
        return self.node(op, *operands, **attrs).output

    def reshaped(self, value: Value, shape: Shape) -> Value:
        """Return the tensor with a shape of which at most one size is unknown."""
        return value if self.shapes.of(value) == shape else self("Reshape", value, shape)
