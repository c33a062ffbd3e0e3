"""The traced methods of a saved object, with names for the tensors that they take and return."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from mprewrite.ir.naming import distinct

# What TensorFlow and Keras 2 save for their own use.
_RESOURCE_METHODS = frozenset({"_create_resource", "_initialize", "_destroy_resource"})
_NO_METHODS = _RESOURCE_METHODS | {"keras_api", "call_and_return_all_conditional_losses"}
OTHER_METHOD = "mprewrite_other_method"  # The `method_name` of a signature that only serves to check a method.
_NUMBERS = ("float64_value", "int64_value", "bool_value")


class Tensor(NamedTuple):
    """An argument or result: its TensorSpecProto, and the number that it is if the caller leaves it out."""

    name: str
    spec: Any
    default: float | None = None


@dataclass(frozen=True)
class Method:
    """One trace of a method. `function` takes the inputs, and then the objects with the ids in `captured`."""

    name: str
    function: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    captured: list[int]
    path: tuple[str, ...]  # The attributes that lead to the method from the root.
    trace: int  # Its place among the method's concrete functions.
    is_for_training: bool  # Whether it was traced with `training=True`.


def has_traces(objects: Any) -> bool:
    """Return whether a SavedObjectGraph holds anything that a user can call."""
    return any(_traces(item) for _, item in _attributes(objects))


def saved_methods(objects: Any) -> list[Method]:
    """Return every trace of every method, public ones first, and of those the nearest to the root."""
    methods = (method for path, item in _attributes(objects) for method in _methods(path, item, objects))
    return sorted(methods, key=_rank)


def main_methods(methods: list[Method]) -> list[Method]:
    """Return those of the saved methods that users are meant to call: the first rank that takes and gives tensors.

    Traces for `training=True` count only if their method has no others.
    """
    usable = [method for method in methods if method.inputs and method.outputs]
    first = next((list(group) for _, group in groupby(usable, _rank)), [])
    inferring = {method.path for method in first if not method.is_for_training}
    return [method for method in first if not (method.is_for_training and method.path in inferring)]


def _rank(method: Method) -> tuple[bool, int]:
    return any(part.startswith("_") and part != "__call__" for part in method.path), len(method.path)


def functions_run_on_loading(objects: Any) -> list[str]:
    """Return the functions that make, fill, restore and free a saved object's resources, such as its tables."""
    ids = [link.node_id for item in objects.nodes for link in item.children if link.local_name in _RESOURCE_METHODS]
    ids += [saved.restore_function for item in objects.nodes for saved in item.saveable_objects.values()]
    return [name for i in ids if 0 <= i < len(objects.nodes) for name in _traces(objects.nodes[i])]


def traced_by_keras(objects: Any) -> set[tuple[str, ...]]:
    """Return the paths of the methods that Keras 2 saves unasked, for each layer below the root."""
    layers = (path for path, item in _attributes(objects) if item.user_object.identifier.startswith("_tf_keras"))
    return {(*path, name) for path in layers for name in ("__call__", "_default_save_signature")}


def _attributes(objects: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each saved object below the root, with the shortest chain of attributes that leads to it."""
    paths: dict[int, tuple[str, ...]] = {0: ()}
    pending = [0] if objects.nodes else []
    for parent in pending:
        for link in objects.nodes[parent].children:
            i = link.node_id
            if i not in paths and 0 <= i < len(objects.nodes) and link.local_name not in _NO_METHODS:
                paths[i] = (*paths[parent], link.local_name)
                pending += [] if _traces(objects.nodes[i]) else [i]  # Keras 2 hangs a method's traces on it again.
                yield paths[i], objects.nodes[i]


def _traces(item: Any) -> list[str]:
    return list(filter(None, (*item.function.concrete_functions, item.bare_concrete_function.concrete_function_name)))


def _methods(path: tuple[str, ...], item: Any, objects: Any) -> Iterator[Method]:
    """Yield a method's traces, the second as `name#2`. Those for `training=True` come last."""
    if not (keys := _traces(item)):
        return
    spec = item.function.function_spec if item.HasField("function") else item.bare_concrete_function.function_spec
    parameters, defaults = _parameters(spec)
    traces = {key: objects.concrete_functions[key] for key in keys if key in objects.concrete_functions}
    calls = {key: _arguments(trace.canonicalized_input_signature, parameters) for key, trace in traces.items()}
    trains = {key: "training" in call and call["training"].bool_value for key, call in calls.items()}
    for number, key in enumerate(sorted(calls, key=trains.__getitem__), 1):
        inputs = [
            Tensor(spec.name if spec.name and not is_keyed else label, spec, defaults.get(label))
            for parameter, value in calls[key].items()
            for label, is_keyed, spec in _specs(value, parameter)
        ]
        results = list(_specs(traces[key].output_signature, "output"))
        outputs = [Tensor(label if keyed else f"output_{i}", spec) for i, (label, keyed, spec) in enumerate(results)]
        if all(tensor.default is not None for tensor in inputs):
            inputs = [tensor._replace(default=None) for tensor in inputs]
        name, captured = ".".join(path) + (f"#{number}" if number > 1 else ""), list(traces[key].bound_inputs)
        yield Method(name, key, _renamed(inputs), _renamed(outputs), captured, path, keys.index(key), trains[key])


def _renamed(tensors: list[Tensor]) -> list[Tensor]:
    names = distinct(tensor.name for tensor in tensors)
    return [tensor._replace(name=name) for name, tensor in zip(names, tensors, strict=True)]


def _items(value: Any) -> list[Any]:
    return [*value.list_value.values, *value.tuple_value.values]


def _parameters(spec: Any) -> tuple[list[str], dict[str, float]]:
    """Return the names of a Python function's positional parameters, and the defaults that are numbers."""
    fields = {pair.key: pair.value for pair in spec.fullargspec.named_tuple_value.values}
    if not fields.keys() >= {"args", "defaults", "kwonlydefaults"}:
        return [], {}
    names = [value.string_value for value in _items(fields["args"])][spec.is_method :]
    stated = dict(zip(reversed(names), reversed(_items(fields["defaults"])), strict=False))
    stated |= fields["kwonlydefaults"].dict_value.fields
    return names, {name: getattr(v, kind) for name, v in stated.items() if (kind := v.WhichOneof("kind")) in _NUMBERS}


def _arguments(signature: Any, parameters: list[str]) -> dict[str, Any]:
    """Return what a trace was called with, by parameter, in the order in which its function takes the tensors."""
    if len(parts := _items(signature)) != 2:
        return {}
    positional, keywords = _items(parts[0]), parts[1].dict_value.fields
    names = [*parameters, *(f"args_{i}" for i in range(len(positional)))]
    return dict(zip(names, positional, strict=False)) | dict(sorted(keywords.items()))


def _specs(value: Any, label: str, is_keyed: bool = False) -> Iterator[tuple[str, bool, Any]]:
    """Yield each dense tensor of a StructuredValue: a name, whether that comes from a key, and its spec."""
    if value.HasField("tensor_spec_value"):
        yield label, is_keyed, value.tensor_spec_value
    for i, item in enumerate(_items(value)):
        yield from _specs(item, f"{label}_{i}", is_keyed)
    fields = [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    for key, item in (*sorted(value.dict_value.fields.items()), *fields):
        yield from _specs(item, key, True)
