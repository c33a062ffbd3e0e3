"""Short spellings of norms: TensorFlow's fused ops for a batch norm, and arithmetic for every other kind."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mprewrite.analysis.shapes import Shapes
from mprewrite.idioms.norms import Norm, Product
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Shape, Value
from mprewrite.passes.fusing.spelling import NodeWriter, Spelled, T, Write


@dataclass(frozen=True)
class Normalized:
    """A norm of a tensor of `shape`, with at most one tensor for a gain and one for an offset."""

    operands: tuple[Value, ...]
    inner: tuple[Value, ...]
    shape: Shape
    axes: tuple[int, ...]
    is_centered: bool
    epsilon: float
    gain_shape: Shape | None  # None if there is no gain.
    offset_shape: Shape | None

    @classmethod
    def of(cls, norm: Norm[Value], shapes: Shapes) -> Normalized | None:
        """Return the layer, if its gain and its offset are weights, which are repeated over its input."""
        shape = shapes.of(norm.x)
        parts = () if norm.gain == (Product(1, ()),) else norm.gain, norm.offset
        weights = [_only_tensor(part) if part else None for part in parts]
        sizes = [shapes.of(weight) if weight else None for weight in weights]
        if not shape or any(part and not _is_repeated(size, shape) for part, size in zip(parts, sizes, strict=True)):
            return None
        axes = tuple(axis % len(shape) for axis in norm.axes)
        return cls((norm.x, *filter(None, weights)), norm.inner, shape, axes, norm.is_centered, norm.epsilon, *sizes)

    @property
    def kind(self) -> str:
        return "batch norm" if self._channel_axis is not None else "layer norm" if self.is_centered else "RMS norm"

    @property
    def _weight_shapes(self) -> list[Shape]:
        return [shape for shape in (self.gain_shape, self.offset_shape) if shape is not None]

    @property
    def _channel_axis(self) -> int | None:
        """The one axis along which statistics and weights vary, if this is a batch norm."""
        kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        if not self.is_centered or len(kept) != 1 or kept == [0] or self.shape[kept[0]] < 0:
            return None
        is_per_channel = (
            set(self.axes) <= set(self._repeats(shape)) and math.prod(shape) == self.shape[kept[0]]
            for shape in self._weight_shapes
        )
        return kept[0] if all(is_per_channel) else None

    def _repeats(self, weight: Shape) -> tuple[int, ...]:
        """Return the axes of the input along which a weight of this shape is repeated."""
        padded = (1,) * (len(self.shape) - len(weight)) + weight
        return tuple(axis for axis, size in enumerate(padded) if size == 1)

    def spell(self, write: Write[T], operands: list[T]) -> Spelled[T]:
        """The backward pass needs only the normalized tensor, and the factor that normalized it."""
        x = operands[0]
        gain = None if self.gain_shape is None else operands[1]
        means = [write("Mean", x, self.axes, keep_dims=True)] if self.is_centered else []
        deviation = write("Sub", x, means[0]) if means else x
        variance = write("Mean", write("Square", deviation), self.axes, keep_dims=True)
        factor = write("Rsqrt", write("AddV2", variance, self.epsilon))
        unit = write("Mul", deviation, factor)
        scaled = unit if gain is None else write("Mul", unit, gain)
        output = scaled if self.offset_shape is None else write("AddV2", scaled, operands[-1])

        def gradients(write: Write[T], given: T) -> list[T]:
            product = write("Mul", given, unit)
            of_unit, overlap = (each if gain is None else write("Mul", each, gain) for each in (given, product))
            rest = write("Sub", of_unit, write("Mul", unit, write("Mean", overlap, self.axes, keep_dims=True)))
            if means:
                rest = write("Sub", rest, write("Mean", of_unit, self.axes, keep_dims=True))
            totals = [
                write("Reshape", write("Sum", terms, self._repeats(shape)), shape)
                for terms, shape in ((product, self.gain_shape), (given, self.offset_shape))
                if shape is not None
            ]
            return [write("Mul", rest, factor), *totals]

        return Spelled([output, *means, variance], gradients)

    def build(self, write: NodeWriter) -> Spelled[Value]:
        axis = self._channel_axis
        return self.spell(write, list(self.operands)) if axis is None else self._fused(write, axis)

    def _fused(self, write: NodeWriter, axis: int) -> Spelled[Value]:
        x, channels, is_last = self.operands[0], self.shape[axis], axis == len(self.shape) - 1
        gain, offset = (
            write("Fill", (channels,), neutral) if shape is None else write.reshaped(weight, (channels,))
            for shape, weight, neutral in (
                (self.gain_shape, self.operands[:2][-1], 1.0),
                (self.offset_shape, self.operands[-1], 0.0),
            )
        )
        image = self._as_image(write, x, axis)
        settings = {"epsilon": self.epsilon, "data_format": "NHWC" if is_last else "NCHW", "is_training": True}
        unused = write.builder.constant([], FLOAT32)
        output, mean, variance, *kept = write.node(
            "FusedBatchNormV3", image, gain, offset, unused, unused, **settings
        ).outputs

        def restored(write: NodeWriter, value: Value) -> Value:
            if image is x:
                return value
            return write("Reshape", value, write("Shape", x) if self.shape.count(-1) > 1 else self.shape)

        def gradients(write: Write[Value], given: Value) -> list[Value]:
            assert isinstance(write, NodeWriter)
            given = given if image is x else self._as_image(write, given, axis)
            of_x, *totals = write.node("FusedBatchNormGradV3", given, image, gain, *kept, **settings).outputs[:3]
            pairs = zip(totals, (self.gain_shape, self.offset_shape), strict=True)
            return [restored(write, of_x), *(write.reshaped(each, shape) for each, shape in pairs if shape is not None)]

        return Spelled([restored(write, output), mean, self._biased(write, variance, channels)], gradients)

    def _as_image(self, write: NodeWriter, value: Value, axis: int) -> Value:
        """Return the tensor with four axes, of which the last or else the second holds the channels."""
        shape = self.shape
        if len(shape) == 4 and axis in (1, 3):
            return value
        if axis == len(shape) - 1:
            return write("Reshape", value, (1, -1, 1, shape[axis]))  # cuDNN limits the size of the first axis.
        ahead, behind = (-1 if -1 in part else math.prod(part) for part in (shape[:axis], shape[axis + 1 :]))
        if max(ahead, behind) >= 0:
            return write("Reshape", value, (ahead, shape[axis], behind, 1))
        rows = write("Prod", write("Slice", write("Shape", value), (0,), (axis,)), (0,), keep_dims=True)
        rest = write.builder.constant([shape[axis], -1, 1], rows.dtype)
        return write(
            "Reshape", value, write.builder.value("ConcatV2", [rows, rest], write.builder.constant(0, rows.dtype))
        )

    def _biased(self, write: NodeWriter, variance: Value, channels: int) -> Value:
        """Return the variance over n, which is the layer's own. The fused op gives that over n - 1."""
        if min(self.shape) > 0:
            factor: Value | float = 1 - channels / math.prod(self.shape)
        else:
            size = write("Cast", write("Size", self.operands[0]), DstT=FLOAT32)
            factor = write("Sub", 1.0, write("RealDiv", float(channels), size))
        return write("MulNoNan", variance, factor)  # With n = 1, a kernel may have divided by zero.


def _only_tensor(total: tuple[Product[Value], ...]) -> Value | None:
    match total:
        case [Product(1, [(tensor, 1)])] if not tensor.port.is_ref:
            return tensor
    return None


def _is_repeated(weight: Shape | None, shape: Shape) -> bool:
    if weight is None or len(weight) > len(shape) or min(weight, default=1) < 1:
        return False
    is_smaller = -1 in shape or math.prod(weight) < math.prod(shape)
    return is_smaller and all(size in (1, full) for size, full in zip(weight[::-1], shape[::-1], strict=False))
