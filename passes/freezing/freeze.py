"""freeze: make a constant of each weight that nothing writes, so that a runtime can prepare it once.

Before:
    variable w
    serve(x, w):   MatMul(x, ReadVariableOp(w))
    embed(x, w):   ResourceGather(w, x)

After:
    weights():     Const
    serve(x):      MatMul(x, weights())
    embed(x):      GatherV2(weights(), x)

Each weight is stored once: in the one graph that reads it, or else in a function that its readers call, and that
TensorFlow inlines. A top-level constant would reach the functions of `tf.saved_model.load` as an argument.

It leaves alone the variables that `Choice` gives a reason for, and those that the model writes or never reads.
"""

from __future__ import annotations

import re
from collections import defaultdict

import tensorflow as tf

from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import add_result, new_function
from mprewrite.edit.retyping import drop_idle_casts
from mprewrite.edit.variables.moving import mark_rest_of_lists
from mprewrite.edit.variables.reads import read_from
from mprewrite.edit.variables.removal import remove_variables
from mprewrite.formats.checkpoints import read_tensors
from mprewrite.ir.dtypes import HALVES, Array, numpy_dtype
from mprewrite.ir.graph import SCOPE, Graph, Node, Program, Use, Value, shape_proto
from mprewrite.ir.model import Model, Variable
from mprewrite.options import freezes, stores_half_weights
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.freezing.choosing import Choice
from mprewrite.wording import counted

_SCOPE = f"{SCOPE}/frozen"


@named_pass("freeze")
def freeze(context: Context) -> bool:
    """Freeze the weights, if the options ask for it, and name each in the report."""
    model = context.model
    if not freezes(context.options) or model.checkpoint is None:
        return False
    choice = Choice(context)
    for variable, reason in choice.kept.items():
        context.note("not-frozen", variable.name, f"stays a variable: {reason}")
    if not any(choice.frozen.values()):
        return False
    gone = list(dict.fromkeys([*choice.frozen, *(s for each in choice.frozen for s in choice.slots.get(each, ()))]))
    mark_rest_of_lists(model, context.analyses.use, gone)
    by_name = choice.by_name
    read = {variable: reads for variable, reads in choice.frozen.items() if reads}
    may_round = stores_half_weights(context.options)
    dtypes = {each: _stored_dtype(each, reads, by_name) if may_round else each.dtype for each, reads in read.items()}
    context.report.half_weights += sum(dtype != variable.dtype for variable, dtype in dtypes.items())
    _replace_reads(model, read, dtypes, by_name)
    remove_variables(model, gone)
    _report(context, gone)
    return True


def _replace_reads(
    model: Model, reads_of: dict[Variable, list[Use]], dtypes: dict[Variable, int], by_name: set[Node]
) -> None:
    assert model.checkpoint is not None
    variable_at = {variable.key: variable for variable in reads_of if variable.key}
    # Weights that the same graphs read share one function.
    groups: dict[tuple[Graph, ...], dict[Variable, Array]] = defaultdict(dict)
    order = {graph: position for position, graph in enumerate(model.graphs())}
    for key, array in read_tensors(model.checkpoint, variable_at):
        variable = variable_at[key]
        reads = reads_of[variable]
        content = array.astype(numpy_dtype(dtypes[variable]), copy=False)
        graphs = sorted({read.node.graph for read in reads}, key=order.__getitem__)
        for program in dict.fromkeys(graph.program for graph in graphs):
            groups[tuple(graph for graph in graphs if graph.program is program)][variable] = content
    for readers, contents in groups.items():
        for graph, values in _store(readers[0].program, readers, contents).items():
            for variable, value in zip(contents, values, strict=True):
                for read in (read for read in reads_of[variable] if read.node.graph is graph):
                    _replace_read(read, value, by_name)


def _stored_dtype(variable: Variable, reads: list[Use], by_name: set[Node]) -> int:
    """Return the variable's dtype, or the half format that every reader casts it to."""
    if any(read.node.op != "ReadVariableOp" or read.node in by_name or read.node.is_public for read in reads):
        return variable.dtype
    users = [use.node for read in reads for use in read.node.output.uses]
    wanted = {user.output.dtype if user.op == "Cast" and not user.attr("Truncate").b else None for user in users}
    half = wanted.pop() if len(wanted) == 1 else None
    return half if half is not None and half in HALVES else variable.dtype


def _store(program: Program, readers: tuple[Graph, ...], contents: dict[Variable, Array]) -> dict[Graph, list[Value]]:
    """Store the weights once, and return the tensors that hold them in each graph that reads them."""
    holder = readers[0] if len(readers) == 1 else new_function(program, "mprewrite_weights")
    constants = [_constant(holder, variable.name, content) for variable, content in contents.items()]
    if len(readers) == 1:
        return {holder: constants}
    for constant in constants:
        add_result(holder, constant)
    calls = {}
    for graph in readers:
        dtypes = [constant.dtype for constant in constants]
        call = Builder(graph, _SCOPE).node("PartitionedCall", [], Tout=dtypes, f=holder.name)
        call.proto.attr["_output_shapes"].list.shape.extend(shape_proto(constant.shape) for constant in constants)
        calls[graph] = call.outputs
    return calls


def _constant(graph: Graph, name: str, content: Array) -> Value:
    dtype = tf.as_dtype(content.dtype).as_datatype_enum
    return Builder(graph).constant(content, dtype, f"{_SCOPE}/{re.sub(r'[^A-Za-z0-9_./-]', '_', name)}")


def _replace_read(read: Use, content: Value, by_name: set[Node]) -> None:
    node = read.node
    if read.value.port.is_ref:
        node.set_input(read.position, content)
        return
    read_from(content, node)
    if node.op == "Identity":
        casts = [use.node for use in node.output.uses if use.node.op == "Cast"]
        if not (node.controls or node.is_public or node in by_name):
            node.output.replace_uses(content)
            node.graph.remove([node])  # With the control edges that ordered it, which would hinder fusion.
        for cast in casts:
            cast.set_type("SrcT", content.dtype)
        drop_idle_casts(casts)


def _report(context: Context, gone: list[Variable]) -> None:
    report = context.report
    report.changed = True
    if not any(variable.dtype in HALVES for variable in context.model.variables):
        report.findings = [finding for finding in report.findings if finding.kind != "half-storage"]
    detail = "left the model for constants, so code that uses them raises; --no-freeze keeps them"
    context.note("frozen", counted(len(gone), "variable"), detail)
    for variable in gone:
        context.note("constant", variable.name, "is no longer a variable")
