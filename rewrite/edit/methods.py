"""Giving a saved object that has no signature one for each of its methods, from reading until writing.

Every check and export then treats it like any other SavedModel.
"""

from __future__ import annotations

from mprewrite.analysis.methods import Method, Tensor, saved_methods
from mprewrite.edit.builder import Builder
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import RESOURCE, VARIANT
from mprewrite.ir.graph import Value, shape_of
from mprewrite.ir.model import Model, Program
from mprewrite.ops import CALLS

_SCOPE = "mprewrite_method"


def is_method_call(name: str) -> bool:
    """Return whether a node of this name only serves a made-up signature, and so is in no file."""
    return f"{_SCOPE}/" in name


def expose_methods(model: Model) -> None:
    """Add a top-level call and a signature for each method, to the programs that have no signature."""
    for program in model.programs:
        if methods := [] if program.signatures() else saved_methods(program.meta.object_graph_def):
            tensors = _top_level_tensors(model, program)
            for number, method in enumerate(methods):
                if _is_callable(method, program, tensors):
                    _add_signature(program, method, [tensors[i] for i in method.captured], f"{_SCOPE}/{number}")


def hide_methods(model: Model) -> None:
    """Remove what `expose_methods` added."""
    for program in model.programs:
        main, signatures = program.main, program.meta.signature_def
        if added := [key for key, signature in signatures.items() if signature.method_name == _SCOPE]:
            for key in added:
                del signatures[key]
            main.remove([node for node in main if is_method_call(node.name)])
            main.shelved = {name: proto for name, proto in main.shelved.items() if not is_method_call(name)}


def _top_level_tensors(model: Model, program: Program) -> dict[int, Value]:
    """Return the tensor that stands for each object which a method may capture, by the object's id."""
    main, objects, assets = program.main, program.meta.object_graph_def, program.meta.asset_file_def
    found: dict[int, Value | None] = {}
    for call in (node for node in main if node.op in CALLS):  # Only its initializer's call tells a table's handle.
        for name in (function.name for function in callees(call) if function.name in objects.concrete_functions):
            found.update(zip(reversed(objects.concrete_functions[name].bound_inputs), call.inputs[::-1], strict=False))
    for i, item in enumerate(objects.nodes):
        if item.HasField("constant"):
            found[i] = main.find(item.constant.operation)
        elif item.HasField("asset") and 0 <= item.asset.asset_file_def_index < len(assets):
            found[i] = main.find(assets[item.asset.asset_file_def_index].tensor_info.name)
    for variable in model.variables:
        for i in variable.ids_in(program):
            found[i] = next((node.output for node in variable.handles if node.graph is main), None)
    return {i: value for i, value in found.items() if value}


def _is_callable(method: Method, program: Program, tensors: dict[int, Value]) -> bool:
    """Return whether the function takes and returns just these tensors. One with a ragged argument does not."""
    function, own = program.functions.get(method.function), [tensor.spec.dtype for tensor in method.inputs]
    if function is None or not tensors.keys() >= set(method.captured) or {RESOURCE, VARIANT} & set(own):
        return False
    stated = [*own, *(tensors[i].dtype for i in method.captured)], [tensor.spec.dtype for tensor in method.outputs]
    return stated == tuple([node.type_of("T") for node in side] for side in (function.arguments, function.results))


def _add_signature(program: Program, method: Method, captured: list[Value], scope: str) -> None:
    builder, signature = Builder(program.main, scope), program.meta.signature_def[method.name]
    signature.method_name = _SCOPE
    inputs = [_argument(builder, tensor) for tensor in method.inputs]
    results = [tensor.spec for tensor in method.outputs]
    call = builder.node(
        "StatefulPartitionedCall", [*inputs, *captured], Tout=[spec.dtype for spec in results], f=method.function
    )
    call.proto.attr["_output_shapes"].list.shape.extend(spec.shape for spec in results)
    for node in (call, *(value.node for value in inputs)):
        node.is_added, node.is_public = False, True  # As if it had been read from the file.
    sides = (signature.inputs, method.inputs, inputs), (signature.outputs, method.outputs, call.outputs)
    for infos, tensors, values in sides:
        for tensor, value in zip(tensors, values, strict=True):
            if tensor.default is None:
                info = infos[tensor.name]
                info.name, info.dtype = value.name, value.dtype
                info.tensor_shape.CopyFrom(tensor.spec.shape)


def _argument(builder: Builder, tensor: Tensor) -> Value:
    if tensor.default is not None:
        return builder.constant(tensor.default, tensor.spec.dtype)
    return builder.value("Placeholder", dtype=tensor.spec.dtype, shape=shape_of(tensor.spec.shape))
