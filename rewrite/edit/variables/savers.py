"""Add variables to, and remove them from, a model's own save and restore ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from mprewrite.analysis.flow import executed
from mprewrite.analysis.variables.savers import FIRST_SAVED_INPUT, RESTORE, SAVE, Entry, listed_strings
from mprewrite.edit.builder import Builder, become_no_op, set_constant
from mprewrite.edit.functions import always_run
from mprewrite.ir.dtypes import INT32, STRING
from mprewrite.ir.graph import SCOPE, Graph, Node, Program, Value
from mprewrite.ir.model import Variable


def set_strings(op: Node, position: int, strings: list[str]) -> None:
    """Give a save or restore op other keys (position 1) or slices (2)."""
    constant = op.inputs[position].node
    if len(constant.output.uses) > 1:
        op.set_input(position, Builder.beside(op).constant(strings, STRING))
    else:
        set_constant(constant, strings, STRING)
        constant.drop_attr("_output_shapes")


def join_saver(program: Program, variable: Variable, handle_in: Callable[[Graph], Value]) -> None:
    """Make the model's own saver save and restore the variable. `handle_in` gives its handle in any graph."""

    def ops_run_by(name: str, op: str) -> tuple[Node | None, list[Node]]:
        target = program.main.nodes.get(name.partition(":")[0])
        return target, [node for node in executed([target] if target else []) if node.op == op]

    key = variable.key or variable.name
    _, saves = ops_run_by(program.meta.saver_def.save_tensor_name, SAVE)
    for save in saves[:1]:
        keys, specs = listed_strings(save, 1), listed_strings(save, 2)
        save.add_input(Builder(save.graph).value("ReadVariableOp", handle_in(save.graph), dtype=variable.dtype))
        save.proto.attr["dtypes"].list.type.append(variable.dtype)
        save.refresh()
        set_strings(save, 1, [*keys, key])
        set_strings(save, 2, [*specs, ""])
    target, restores = ops_run_by(program.meta.saver_def.restore_op_name, RESTORE)
    for restore in restores[:1]:
        graph = restore.graph
        builder = Builder(graph, f"{SCOPE}/restore", restore.device)
        names = builder.constant([key], STRING), builder.constant([""], STRING)
        value = builder.value(RESTORE, restore.inputs[0], *names, dtypes=[variable.dtype])
        assign = Builder(graph, builder.scope).node("AssignVariableOp", handle_in(graph), value)
        always_run(assign)
        for waiting in [target] if graph.is_top_level and target else [r.inputs[0].node for r in graph.results]:
            if waiting not in graph.arguments and waiting is not restore.inputs[0].node:
                waiting.add_control(assign)


def drop_entries(entries: Iterable[Entry]) -> None:
    """Remove entries from their save and restore ops. Whatever read a dropped output must be gone already."""
    by_op: dict[Node, set[int]] = defaultdict(set)
    for entry in entries:
        by_op[entry.op].add(entry.position)
    for op, dropped in by_op.items():
        dtypes = op.proto.attr["dtypes"].list.type
        kept = [i for i in range(len(dtypes)) if i not in dropped]
        if not kept:  # The op's definition demands at least one tensor.
            _save_nothing(op) if op.op == SAVE else become_no_op(op)
            continue
        for position in (1, 2):
            strings = listed_strings(op, position)
            set_strings(op, position, [strings[i] for i in kept])
        if op.op == SAVE:
            op.set_inputs([*op.inputs[:FIRST_SAVED_INPUT], *(op.inputs[FIRST_SAVED_INPUT + i] for i in kept)])
        else:
            op.outputs = [op.outputs[i] for i in kept]
            for index, value in enumerate(op.outputs):
                value.index = index
            op.drop_attr("_output_shapes")
        dtypes[:] = [dtypes[i] for i in kept]
        op.refresh()


def _save_nothing(save: Node) -> None:
    """Make the op save a lone zero, since the op that merges a checkpoint's parts needs its file."""
    set_strings(save, 1, [f"{SCOPE}/empty/{save.name}"])
    set_strings(save, 2, [""])
    save.set_inputs([*save.inputs[:FIRST_SAVED_INPUT], Builder.beside(save).constant(0, INT32)])
    save.proto.attr["dtypes"].list.type[:] = [INT32]
    save.refresh()
