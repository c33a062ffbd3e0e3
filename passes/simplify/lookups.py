"""Sparing the copy of a table that is both looked up and multiplied by, as a language model's tied embedding is."""

from __future__ import annotations

from mprewrite import ops
from mprewrite.edit.builder import Builder
from mprewrite.edit.variables.reads import read_from
from mprewrite.ir.model import Variable
from mprewrite.passes.simplify.editor import Editor


def gather_from_reads(editor: Editor) -> None:
    """Look rows up in the table's value, and not through its handle.

    After one lookup through the handle, TensorFlow copies the whole variable each time that it is read.
    """
    lookups = [node for graph in editor.graphs for node in graph if node.op == "ResourceGather"]
    if not lookups:
        return  # Spares analyzing the model again.
    editor.settle()
    use = editor.context.analyses.use
    tied = {variable for variable in editor.model.variables if _is_tied(variable, editor)}
    for lookup in lookups:
        handle = lookup.inputs[0]
        variables = use.variables_at.get(handle)
        if variables and tied.issuperset(variables) and editor.is_unconditional(lookup):
            table = Builder.beside(lookup).read(handle, lookup.output.dtype)
            table.node.add_control(*lookup.controls)
            read_from(table, lookup)
            editor.edits += 1


def _is_tied(variable: Variable, editor: Editor) -> bool:
    accesses = editor.context.analyses.use.of[variable]
    if accesses.writes or not any(read.node.op == "ResourceGather" for read in accesses.reads):
        return False
    whole = editor.flow.copies(read.node.output for read in accesses.reads if read.node.op == "ReadVariableOp")
    return any(use.node.op in ops.MATMULS for value in whole for use in value.uses)
