"""What mprewrite knows of each TensorFlow op: one record for each, and the sets that follow from the records.

An op without a record stays in float32, and ends a loss-scaled region.
"""

from __future__ import annotations

from collections.abc import Callable

from mprewrite.ops import arithmetic, control, images, matmuls, movement, reductions, state
from mprewrite.ops.schema import MAY_BE_HALF, NONLINEAR, Math, Op, Tag
from mprewrite.reasons import Rule

_TABLES = (arithmetic, control, images, matmuls, movement, reductions, state)
RECORDS: list[Op] = [op for table in _TABLES for op in table.RECORDS]
_BY_NAME = {op.name: op for op in RECORDS}
_UNKNOWN = Op("", Math.OTHER, Rule.UNKNOWN_OP, NONLINEAR)
_RANDOM_WORDS = ("Random", "TruncatedNormal", "StatefulStandardNormal", "StatefulUniform", "Multinomial")


def record(name: str) -> Op:
    """Return the op's record, or a cautious one if it has none."""
    return _BY_NAME.get(name, _UNKNOWN)


def tagged(*tags: Tag) -> frozenset[str]:
    """Return the names of the ops that have any of the tags."""
    return _where(lambda op: not op.tags.isdisjoint(tags))


def computing(*kinds: Math) -> frozenset[str]:
    """Return the names of the ops that do any of these kinds of math."""
    return _where(lambda op: op.math in kinds)


def _where(holds: Callable[[Op], bool]) -> frozenset[str]:
    return frozenset(op.name for op in RECORDS if holds(op))


def is_random(name: str) -> bool:
    """Return whether the op draws random numbers. It goes by name, as each TensorFlow release adds such ops."""
    return any(word in name for word in (*_RANDOM_WORDS, "CandidateSampler", "SampleDistorted"))


HALF_CAPABLE = _where(lambda op: op.kept_by is MAY_BE_HALF)

MATMULS = computing(Math.MATMUL)
SEALED_MATMULS = tagged(Tag.SEALED)
RECURRENT_LAYERS = tagged(Tag.RECURRENT_LAYER)
RECURRENT_GRADIENTS = tagged(Tag.RECURRENT_GRADIENT)
HALF_BY_DEFAULT = MATMULS | RECURRENT_LAYERS
RECURRENT_CELLS = tagged(Tag.RECURRENT_CELL)

CALLS, BRANCHES, LOOPS = tagged(Tag.CALL), tagged(Tag.BRANCH), tagged(Tag.LOOP)
CALLERS = CALLS | BRANCHES | LOOPS
BATCHING_CALLS = tagged(Tag.BATCHING)
ENTERS, EXITS, NEXT_ITERATIONS = tagged(Tag.ENTER), tagged(Tag.EXIT), tagged(Tag.NEXT_ITERATION)
SWITCHES, MERGES = tagged(Tag.SWITCH), tagged(Tag.MERGE)
V1_CONTROL_FLOW = ENTERS | EXITS | SWITCHES | MERGES | NEXT_ITERATIONS

PLACEHOLDERS = tagged(Tag.PLACEHOLDER)
VARIABLES = tagged(Tag.HANDLE)
RESOURCE_READS = tagged(Tag.READ)
ASSIGNMENTS = tagged(Tag.ASSIGNMENT)
STORED = computing(Math.CONSTANT, Math.VARIABLE)  # Constants, variables, and reads of a whole variable.

VIEWS = tagged(Tag.VIEW)
LOOKUPS = computing(Math.LOOKUP)
CONTAINER_OPS = tagged(Tag.CONTAINER)
SHAPE_READERS = computing(Math.SHAPE)
# The ops that may be half and only move elements, and those that may be half and compute something cheap.
MOVEMENT = computing(Math.COPY, Math.JOIN, Math.PART, Math.LOOKUP) & HALF_CAPABLE | CONTAINER_OPS
ARITHMETIC = HALF_CAPABLE - HALF_BY_DEFAULT - MOVEMENT - SHAPE_READERS - STORED - CALLERS - computing(Math.CAST)

ELEMENTWISE = frozenset(op.name for op in arithmetic.RECORDS if op.math is not Math.OTHER) - {"AccumulateNV2"}
DIVISIONS = computing(Math.DIVIDE)
REDUCTIONS = _where(lambda op: op.kept_by is Rule.REDUCTION)
FUSED_NORMS = tagged(Tag.FUSED_NORM)
FUSED_NORM_GRADIENTS = tagged(Tag.FUSED_NORM_GRADIENT)
MAX_POOL_GRADIENTS = tagged(Tag.MAX_POOL_GRADIENT)
RANKINGS = tagged(Tag.RANKING)
COLLECTIVES = tagged(Tag.COLLECTIVE)
