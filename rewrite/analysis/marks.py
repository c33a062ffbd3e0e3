"""The marks that respellings leave on ops, and the limits within which half suits a pool or a softmax."""

from __future__ import annotations

from mprewrite.ir.graph import Value

LARGEST_POOL = 64  # The CPU kernel sums the window in half.
HARMLESS_OFFSET = 16.0  # Added to attention scores, a number up to this size costs half few digits.
# Marks a mask whose rows each peak at zero. Its other elements may overflow to -inf, which a softmax takes as meant.
MASK_ATTR = "_mprewrite_mask"
# Marks a select whose fill gets no weight from the softmax, in any row that keeps a score.
HIDING_ATTR = "_mprewrite_hiding"
# Marks a step toward a sigmoid that has long reached its limit when the step overflows.
SATURATING_ATTR = "_mprewrite_saturating"
# Marks the op that ends such steps in a sigmoid's place: its result is small, even if an operand has overflowed.
BOUNDED_ATTR = "_mprewrite_bounded"
# Marks the reshape, the product and the sum that oneDNN fuses with the batch norm before them.
NORM_PART_ATTR = "_mprewrite_norm_part"


def is_mask(value: Value) -> bool:
    return MASK_ATTR in value.node.proto.attr


def may_overflow(value: Value) -> bool:
    """Return whether an infinity here does no harm: in a marked mask, in scores with one added, or in a gate."""
    return is_mask(value) or any(map(is_mask, value.node.inputs)) or SATURATING_ATTR in value.node.proto.attr
