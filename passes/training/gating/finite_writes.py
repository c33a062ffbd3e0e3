"""Keep NaN and infinity out of the variables whose writes cannot be gated by a step's flag."""

from __future__ import annotations

from mprewrite.edit.builder import Builder
from mprewrite.ir.graph import SCOPE, Node, Use, Value, shape_of
from mprewrite.ir.model import Variable

_NEUTRAL = {"Add": "ZerosLike", "Sub": "ZerosLike", "Mul": "OnesLike", "Div": "OnesLike"}
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def written_position(write: Node) -> int:
    """Return which input holds what is written, or for an optimizer's op the gradient."""
    gradients = (use.position for use in write.reads() if use.port.argument in ("grad", "gradient", "delta"))
    return next(gradients, len(write.inputs) - 1)


def is_protected(write: Node) -> bool:
    """Return whether an earlier rewrite added the write, gated it, or made it take finite values only.

    The model may have been saved and read since then, which leaves only the node names to tell.
    """
    source = write.inputs[written_position(write)].node
    is_filtered = source.op.startswith("Select") and source.origin.startswith(f"{SCOPE}/")
    return is_filtered or write.origin.startswith(f"{SCOPE}/") or write.origin.endswith(f"/{SCOPE}_gated")


def take_finite_values_only(write: Node, variables: list[Variable], or_zero: bool = False) -> bool:
    """Make a write leave an element as it is where the new value is not finite. Return whether that was possible.

    With `or_zero` it writes zero there. An optimizer's op gets zero for such an element of its gradient.
    """
    op, position = write.op.removeprefix("Resource").removesuffix("VariableOp"), written_position(write)
    builder, value = Builder.beside(write), write.inputs[position]
    if or_zero or "Apply" in op:
        rates = [use for use in write.reads() if use.port.argument in ("lr", "alpha")]
        for use in (Use(write, position), *rates):
            zero_what_is_not_finite(use)
        return True
    if op[-3:] in _NEUTRAL:
        choice, fallback = "Select", builder.value(_NEUTRAL[op[-3:]], value)
    elif op == "Assign" and _may_resize(write, variables):
        return False
    else:
        # A write to a part of a variable may broadcast its value.
        choice, fallback = "Select" if op == "Assign" else "SelectV2", _overwritten(write, op, builder)
    write.set_input(position, builder.value(choice, builder.value("IsFinite", value), value, fallback))
    return True


def zero_what_is_not_finite(use: Use) -> None:
    """Give the reader zero in place of each element that is not finite."""
    builder, value = Builder.beside(use.node), use.value
    zeros = builder.value("ZerosLike", value)
    use.node.set_input(use.position, builder.value("Select", builder.value("IsFinite", value), value, zeros))


def _may_resize(assign: Node, variables: list[Variable]) -> bool:
    if assign.inputs[0].port.is_ref:
        return not assign.attr("validate_shape").b
    shapes = (shape_of(handle.attr("shape").shape) for variable in variables for handle in variable.handles)
    return any(shape is None or -1 in shape for shape in shapes)


def _overwritten(write: Node, op: str, builder: Builder) -> Value:
    """Return a tensor of the elements that the write is about to replace."""
    target, *places, value = write.inputs
    gather = "GatherNd" if op.startswith("ScatterNd") else "Gather" if op.startswith("Scatter") else ""
    if target.port.is_ref:
        read = builder.after(target)
        part = builder.value(gather, read, *places) if gather else read
    elif gather:
        read = part = builder.value(f"Resource{gather}", target, *places, dtype=value.dtype)
    else:
        read = part = builder.read(target, value.dtype)
    read.node.add_control(value.node, *write.controls)
    if op == "StridedSliceAssign":
        return builder.value("StridedSlice", part, *places, **{mask: write.attr(mask).i for mask in _SLICE_MASKS})
    return part
