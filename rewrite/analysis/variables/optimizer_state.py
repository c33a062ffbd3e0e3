"""Tell optimizer slots, such as Adam's moments, from the user's own variables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Program, Shape
from mprewrite.ir.model import Model, Variable
from mprewrite.ir.reachability import closure
from mprewrite.ir.variable_collections import variable_definitions

_AVERAGE = re.compile(r"average|avg|moving|shadow|biased|(^|[^a-z])(ema|swa)([^a-z]|$)", re.IGNORECASE)
_SLOT_NAMES = ("m", "v", "vhat", "adam_m", "adam_v", "momentum", "rms", "accumulator")
_POWER = re.compile(r"(^|/)beta\d_power(_\d+)?$")


def optimizer_state(model: Model) -> set[Variable]:
    """Return the float variables that only an optimizer needs. Moving averages of weights are not among them."""
    weights = {variable.name: variable for variable in model.variables if variable.trainable}
    owned = {program: _owned_by_optimizers(program) for program in model.programs}
    users_own = {
        definition.variable_name.partition(":")[0]
        for program in model.programs
        for collection in ("moving_average_variables", "model_variables")
        for definition in variable_definitions(program, collection)
    }
    found = set()
    for variable in model.variables:
        if variable.dtype not in FLOATS or variable.name in users_own or _AVERAGE.search(variable.name.split("/")[-1]):
            continue
        if variable.objects:
            is_state = variable.shape != () and any(i in owned[p] for p, i in variable.objects)
        else:
            is_slot = is_slot_name(variable.name, variable.shape, weights) or _is_colocated(variable, weights)
            is_state = not variable.trainable and (is_slot or bool(_POWER.search(variable.name)))
        if is_state:
            found.add(variable)
    return found


def is_slot_name(name: str, shape: Shape | None, weights: dict[str, Variable]) -> bool:
    """Return whether a name and shape are those of an optimizer slot of one of the weights.

    TF1 names such a slot after its weight and its optimizer, as in dense/kernel/Adam_1 or Adam/dense/kernel/m.
    """
    *scopes, last = name.split("/")
    owners = (weights.get("/".join(scopes[start:])) for start in range(len(scopes)))
    is_optimizers = last[:1].isupper() or last in _SLOT_NAMES
    return is_optimizers and not _AVERAGE.search(last) and any(owner and owner.shape == shape for owner in owners)


def _is_colocated(variable: Variable, weights: dict[str, Variable]) -> bool:
    groups = (group.decode(errors="replace") for node in variable.handles for group in node.attr("_class").list.s)
    owners = (weights.get(group.removeprefix("loc:@")) for group in groups)
    return any(owner and owner.shape == variable.shape and f"{owner.name}/" in variable.name for owner in owners)


def variables_with_slots(model: Model) -> dict[Variable, list[Variable]]:
    """Return the variables that have a legacy optimizer's slots, with those. The object loader ties their dtypes."""
    variable_at = {place: variable for variable in model.variables for place in variable.objects}
    found: dict[Variable, list[Variable]] = {}
    for program in model.programs:
        for slot in (slot for item in program.meta.object_graph_def.nodes for slot in item.slot_variables):
            if owner := variable_at.get((program, slot.original_variable_node_id)):
                state = variable_at.get((program, slot.slot_variable_node_id))
                found.setdefault(owner, []).extend([state] if state else [])
    return found


def _owned_by_optimizers(program: Program) -> set[int]:
    objects = program.meta.object_graph_def.nodes

    def state_children(i: int) -> Iterator[int]:
        for link in objects[i].children if 0 <= i < len(objects) else []:
            child = objects[link.node_id] if 0 <= link.node_id < len(objects) else None
            is_container = child is not None and child.user_object.identifier.startswith("trackable_")
            is_state = child is not None and child.HasField("variable") and not child.variable.trainable
            if (is_container or is_state) and "trainable_variables" not in link.local_name:
                yield link.node_id

    slots = {slot.slot_variable_node_id for item in objects for slot in item.slot_variables}
    optimizers = [i for i, item in enumerate(objects) if _is_optimizer(item)]
    averages = [link.node_id for i in optimizers for link in objects[i].children if _AVERAGE.search(link.local_name)]
    trained = [link.node_id for i in optimizers for link in objects[i].children if "trainable_var" in link.local_name]
    return (slots | closure(optimizers, state_children).keys()) - closure([*averages, *trained], state_children).keys()


def _is_optimizer(item: Any) -> bool:
    children = {link.local_name.lstrip("_") for link in item.children}
    return "optimizer" in item.user_object.identifier.lower() or {"iterations", "variables"} <= children
