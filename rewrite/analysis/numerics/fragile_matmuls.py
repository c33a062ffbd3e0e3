"""Matmuls that are really a sum of squares or of exponentials, which half would ruin."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from mprewrite.analysis.constants import source_of
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.numerics import old_ops as ops
from mprewrite.ir.graph import Node, Value

_NEEDS_POSITIVE = ops.RECIPROCALS | ops.names("""
    Sqrt Cholesky MatrixInverse MatrixSolve LogMatrixDeterminant MatrixSquareRoot
""")
_SPANS_DECADES = ops.POWERS | ops.names("ComplexAbs Softmax")
_SCORE_PATH = ops.MOVEMENT | ops.DIVISIONS | ops.names("Add AddV2 BiasAdd Mul")
_PLAIN_ARITHMETIC = ops.MOVEMENT | ops.ADDITIONS | ops.DIVISIONS | ops.names("Mul Neg Maximum Relu ClipByValue")


def fragile_matmuls(flow: Flow) -> Iterator[tuple[Value, str]]:
    for matmul in _matmuls_ahead_of(_NEEDS_POSITIVE, flow):
        first, *others = (_untransposed(value, flow) for value in matmul.inputs)
        if first in others:
            yield matmul.output, "it sums squares that a root or a factorization needs positive"
    for matmul in _matmuls_ahead_of(ops.LOGARITHMS, flow):
        if any(value.node.op in _SPANS_DECADES for value in _terms(matmul.inputs, flow)):
            yield matmul.output, "it mixes powers or probabilities for a logarithm, where a flush to zero is fatal"
    for matmul in (node for node in flow.live_nodes if node.op in ops.MATMULS):
        sources = (_untransposed(value, flow).node for value in matmul.inputs)
        if any(node.op == "Exp" and _is_raw_score(node.inputs[0], flow) for node in sources):
            yield matmul.output, "it sums exponentials that nothing has normalized"


def _is_raw_score(value: Value, flow: Flow) -> bool:
    """Subtracting the maximum, or negating a distance, would keep the exponential below 1."""
    terms = flow.upstream([value], lambda use: carries_numbers(use) and use.node.op in _SCORE_PATH)
    return any(term.node.op in ops.MATMULS for term in terms) and not any(term.node.op == "Neg" for term in terms)


def _terms(values: Iterable[Value], flow: Flow) -> dict[Value, None]:
    return flow.upstream(
        values, lambda use: carries_numbers(use) and (use.node.op in _PLAIN_ARITHMETIC or flow.crosses(use))
    )


def _matmuls_ahead_of(consumers: frozenset[str], flow: Flow) -> list[Node]:
    operands = [node.inputs[-1 if node.op in ops.LOGARITHMS else 0] for node in flow.live_nodes if node.op in consumers]
    return [value.node for value in _terms(operands, flow) if value.node.op in ops.MATMULS]


def _untransposed(value: Value, flow: Flow) -> Value:
    source = source_of(value, flow)
    return source_of(source.node.inputs[0], flow) if source.node.op == "Transpose" else source
