"""Add taps: ops that record statistics of inner tensors while a model runs, within functions and loops too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import FLOAT32, INT32
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import SCOPE, Use, Value

TAPS = "mprewrite_taps"  # The shared name of the variable in which taps record.
SAMPLED_ELEMENTS = 128
UNSEEN = -1  # What a row holds if its op never ran.

# Turns a flat float32 tensor into one row.
Statistic = Callable[[Builder, Value], Value]


def extremes(builder: Builder, flat: Value) -> Value:
    """Build a row of two: the largest finite magnitude, and 1 if any element is NaN.

    Infinities are left out, because one that float32 holds is the same in half.
    """
    axis, zero = builder.constant(0, INT32), builder.constant(0, FLOAT32)
    finite = builder.value("SelectV2", builder.value("IsFinite", flat), builder.value("Abs", flat), zero)
    has_nan = builder.cast(builder.value("Any", builder.value("IsNan", flat), axis), FLOAT32)
    return builder.value("Pack", [builder.value("Max", finite, axis), has_nan])


def some_elements(builder: Builder, flat: Value) -> Value:
    """Build a row of elements from pseudo-random places, which are the same in every run."""
    padded = builder.value("ConcatV2", [flat, builder.constant([0], FLOAT32)], builder.constant(0, INT32))
    draws = builder.constant(np.random.default_rng(0).integers(0, 2**31, SAMPLED_ELEMENTS), INT32)
    return builder.value(
        "Gather", padded, builder.value("FloorMod", draws, builder.value("Size", padded, out_type=INT32))
    )


def add_taps(values: Iterable[tuple[int, Value]], rows: int, statistic: Statistic) -> tuple[int, int]:
    """Record each value's statistic in its row of a shared variable. Return the variable's shape."""
    is_range = statistic is extremes
    shape = (max(rows, 1), 2 if is_range else SAMPLED_ELEMENTS)
    frames = cache(Frames)
    for row, value in values:
        uses = list(value.uses)
        builder = tap_builder(value, row, frames(value.node.graph))
        flat = builder.value("Reshape", builder.cast(value, FLOAT32), builder.constant([-1], INT32))
        on_cpu, handle = taps_variable(builder, shape)
        op = "ResourceScatterMax" if is_range else "ResourceScatterUpdate"
        record = on_cpu.node(op, handle, builder.constant(row, INT32), statistic(builder, flat))
        # Consumers wait for the tap, so it runs exactly when they do and holds no tensor for long.
        put_in_place(value, builder.after(value, record), uses, builder)
    return shape


def tap_builder(value: Value, row: int, frames: Frames) -> Builder:
    """Return a builder for ops that run when the value is computed."""
    builder = Builder(value.node.graph, f"{SCOPE}/tap{row}")
    return builder.within(value) if frames.has_control_flow else builder


def taps_variable(builder: Builder, shape: tuple[int, int]) -> tuple[Builder, Value]:
    """Return a builder for the device of the taps' variable, and a handle of that variable."""
    on_cpu = Builder(builder.graph, builder.scope, "/device:CPU:0", builder.anchor)
    return on_cpu, on_cpu.value("VarHandleOp", dtype=FLOAT32, shape=shape, shared_name=TAPS)


def put_in_place(value: Value, replacement: Value, uses: list[Use], builder: Builder) -> None:
    """Give these readers the replacement. A top-level value without readers is fetched, so it gives up its name."""
    for use in uses:
        use.node.set_input(use.position, replacement)
    if builder.graph.is_top_level and not uses and len(value.node.outputs) == 1:
        name = value.node.name
        builder.graph.rename(value.node, f"{name}/{SCOPE}_tapped")
        builder.after(replacement, name=name)
