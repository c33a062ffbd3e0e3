"""Leaving in float32 the saved methods that could not be run, so that "verified" holds for the whole model."""

from __future__ import annotations

from collections.abc import Container, Iterator

from mprewrite.analysis.endpoints import Endpoint
from mprewrite.analysis.training.steps import Training
from mprewrite.analysis.work import is_heavy
from mprewrite.ir.graph import Node, NodeKey
from mprewrite.reasons import Reason, Rule


def unchecked_pins(training: Training, endpoints: list[Endpoint], ran: Container[Endpoint]) -> dict[NodeKey, Reason]:
    """Return a pin for each matmul that only such methods use. One that trains has its finite check instead."""
    programs, step_writes = training.flow.model.programs, {node for step in training.steps for node in step.fed_writes}
    missed = [endpoint for endpoint in endpoints if endpoint.is_method and endpoint not in ran]

    def methods() -> Iterator[tuple[str, list[Node]]]:
        yield from ((endpoint.name, list(endpoint.nodes(programs[endpoint.program]))) for endpoint in missed)
        for program in programs:
            for name, function in program.uncallable_methods.items():
                graphs = training.flow.with_callees([program.functions[function]])
                yield name, [node for graph in graphs for node in graph]

    serving = [(name, nodes) for name, nodes in methods() if step_writes.isdisjoint(nodes)]
    pins = {node.key: Rule.UNCHECKED(name) for name, nodes in serving for node in filter(is_heavy, nodes)}
    others = (endpoint for endpoint in endpoints if pins and endpoint not in missed)
    shared = {node.key for endpoint in others for node in endpoint.nodes(programs[endpoint.program])}
    return {key: reason for key, reason in pins.items() if key not in shared}
