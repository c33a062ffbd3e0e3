"""The order in which to call a model's endpoints again, so that what one stores reaches those that read it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import islice

from mprewrite.analysis.endpoints import Endpoint

_MOST_PAIRED_CALLS = 128


def calls_after_writes(endpoints: list[Endpoint], sampled: Container[Endpoint]) -> list[Endpoint]:
    """Return the calls to make after each endpoint's first. None of them takes made-up inputs."""
    real = [endpoint for endpoint in endpoints if endpoint in sampled or not endpoint.inputs]
    calls = [endpoint for endpoint in real if endpoint in sampled or not endpoint.writes]
    # A second writer may clear what the first has stored, or be the one that passes it on.
    if sum(bool(endpoint.writes) for endpoint in endpoints) > 1:
        paired = (call for each in real if each.writes and each in sampled for call in _with_readers(each, real))
        calls += islice(paired, _MOST_PAIRED_CALLS)
    return calls


def _with_readers(writer: Endpoint, endpoints: list[Endpoint]) -> Iterator[Endpoint]:
    """Yield the writer and then its readers, and the same for each chain such as stage, commit, search."""
    chains, reached = [[writer]], writer.writes
    for chain in chains:
        stored = chain[-1].writes
        readers = [endpoint for endpoint in endpoints if endpoint.reads & stored]
        if readers:
            yield from chain
            yield from sorted(readers, key=lambda each: (bool(each.writes & stored), each not in chain))
        for reader in readers:
            if reader.writes - reached:
                chains.append([*chain, reader])
                reached |= reader.writes
