"""Add ops that round float32 tensors as half would, and that each run can switch on or off.

Each reads its setting from a row of the taps' variable, so one loaded model serves for any choice of rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from mprewrite.edit.builder import Builder
from mprewrite.edit.taps import put_in_place, tap_builder, taps_variable
from mprewrite.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT32, HalfFormat
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Use, Value

SETTING_WIDTH = 3  # A row of zeros rounds nothing.
_FLOAT32_FRACTION_BITS = 23


def setting(half: HalfFormat, coarseness: float = 1) -> tuple[float, float, float]:
    """Return the row that rounds as half does, but with steps that are `coarseness`, a power of 2, times as large."""
    step = 2 ** (_FLOAT32_FRACTION_BITS - half.fraction_bits) * coarseness
    # Beside this offset, float32's own steps are those of half's subnormal numbers.
    offset = 1.5 * half.smallest_normal * step / max(coarseness, 1)
    return step / 2, step - 1, offset


def add_rounding(places: Iterable[tuple[int, Value | Use]], rows: int, half: HalfFormat) -> tuple[int, int]:
    """Round each tensor as its row says, for all readers or for one. Return the shape of the variable with the rows."""
    shape, frames = (rows, SETTING_WIDTH), cache(Frames)
    for row, place in places:
        value, uses = (place.value, [place]) if isinstance(place, Use) else (place, list(place.uses))
        builder = tap_builder(value, row, frames(value.node.graph))
        on_cpu, handle = taps_variable(builder, shape)
        own = on_cpu.value("ResourceGather", handle, builder.constant(row, INT32), dtype=FLOAT32)
        put_in_place(value, _rounded(builder, value, own, half), uses, builder)
    return shape


def _rounded(builder: Builder, value: Value, row: Value, half: HalfFormat) -> Value:
    half_step, dropped_bits, offset = builder.node("Unpack", row, num=SETTING_WIDTH).outputs
    # Most rows are off in any one run, and going round their ops saves as much time as the model itself takes.
    untouched, value = builder.node("Switch", value, builder.cast(half_step, BOOL)).outputs
    if half.dtype == FLOAT16:  # bfloat16 underflows only where float32 does.
        value = builder.value("Sub", builder.value("AddV2", value, offset), offset)
    bits = builder.value("AddV2", builder.value("Bitcast", value, type=UINT32), builder.cast(half_step, UINT32))
    kept_bits = builder.value("Invert", builder.cast(dropped_bits, UINT32))
    rounded = builder.value("Bitcast", builder.value("BitwiseAnd", bits, kept_bits), type=FLOAT32)
    return builder.value("Merge", [untouched, rounded])
