"""Walking an ONNX graph, and the graphs within its loops and branches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnx import TensorProto, helper

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def all_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from all_graphs(attribute.g)


def all_nodes(graph: Any) -> Iterator[Any]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def attribute_of(node: Any, name: str) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), None)
