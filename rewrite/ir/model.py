"""A whole model: its meta graphs, and the variables that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import Graph, Node, Program, Shape, Value
from mprewrite.ir.tensorflow_internals import TrackableObjectGraph

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(eq=False)
class Variable:
    """One variable, with every place that records it: handles, saved objects and a checkpoint key."""

    name: str
    dtype: int
    shape: Shape | None
    trainable: bool | None = None  # None where the file does not say.
    handles: list[Node] = field(default_factory=list)  # Top-level nodes, from every meta graph.
    objects: list[tuple[Program, int]] = field(default_factory=list)  # The ids of its saved objects.
    key: str | None = None  # In the checkpoint.
    slice_spec: str = ""  # Set for one part of a partitioned variable.
    fixed_because: str = ""  # Why its dtype cannot change, if it cannot.
    peek: Callable[[], Array | None] | None = None  # Reads its present value, where no checkpoint holds that.

    def ids_in(self, program: Program) -> list[int]:
        """Return the ids of the variable's saved objects in one meta graph."""
        return [i for owner, i in self.objects if owner is program]

    def __repr__(self) -> str:
        return f"<variable {self.name}>"


@dataclass
class Checkpoint:
    """The input's tensors, which stay on disk, and the edits to apply as they stream through."""

    prefix: Path
    stored: dict[str, tuple[int, Shape]]
    object_graph: TrackableObjectGraph | None = None
    slices: dict[str, list[str]] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)  # Second keys of a tensor, which share the edits of its first.
    retyped: dict[str, int] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    added: dict[str, Array] = field(default_factory=dict)  # New tensors, and new values for stored ones.
    unsaved: set[str] = field(default_factory=set)  # New weights: listed as stored, but not in the input's files.
    factors: dict[str, Array] = field(default_factory=dict)  # What a tensor is multiplied by, ahead of any retyping.
    baked: set[str] = field(default_factory=set)  # Tensors whose values went into constants or other tensors.
    renamed: dict[str, str] = field(default_factory=dict)  # The key under which a tensor is written, if not its own.

    @property
    def is_edited(self) -> bool:
        return bool(self.retyped or self.removed or self.added or self.factors or self.renamed)


@dataclass
class Model:
    """All the meta graphs of one file, with the checkpoint and the variables that they share."""

    programs: list[Program]
    checkpoint: Checkpoint | None = None
    variables: list[Variable] = field(default_factory=list)
    captures: dict[Node, Variable] = field(default_factory=dict)  # Arguments that the object graph binds, not a call.
    is_guarded: bool = False  # Whether it was read with the guards of a float16 result, which are put back at the end.
    folder: Path | None = None  # Where it was read from, which is where its assets are.

    def graphs(self) -> list[Graph]:
        return [graph for program in self.programs for graph in program.graphs()]

    def nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs() for node in graph)

    def asset_names(self) -> set[str]:
        return {name for program in self.programs for name in program.assets().values()}

    def fed_values(self) -> set[Value]:
        return {value for program in self.programs for value in program.fed_values()}

    def named_nodes(self) -> set[Node]:
        """Return the nodes that a signature or the user feeds or fetches."""
        return {value.node for program in self.programs for value in (*program.fed_values(), *program.fetched_values())}
