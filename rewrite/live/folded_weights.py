"""Refuse to fine-tune a rewritten model whose weights were folded, as that would train a different model."""

from __future__ import annotations

from collections import defaultdict

from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.analysis.training.steps import Training
from mprewrite.edit.variables.moving import FOLDED_SCOPE
from mprewrite.errors import ModelError
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import SHORTENED_LIST_ATTR
from mprewrite.ir.model import Variable

_CURE = "Fine-tune the original model, or rewrite it with weights='float32', which folds nothing."


def refuse_folded_training(training: Training) -> None:
    """Raise ModelError if the step trains a folded weight, or all that is left of a list that held one."""
    variables = training.flow.model.variables
    written = {variable for each in training.writes.values() for variable in each if variable.dtype in FLOATS}
    folded = [variable for variable in variables if FOLDED_SCOPE in variable.name and variable.trainable]
    if trained := [variable for variable in folded if variable in written]:
        raise ModelError(f"The function trains {trained[0].name}, which other weights were folded into. {_CURE}")
    lost = [name for name, rest in _shortened_lists(training).items() if training.trains and written >= rest]
    if folded and not written and _drops_its_gradients(training):  # Nothing at all is left of the list.
        lost.append(folded[0].name.partition(FOLDED_SCOPE)[2])
    if lost:
        raise ModelError(
            f"The function trains what is left of a rewritten model's list of weights, but {lost[0]} was folded "
            f"and is no longer in it. {_CURE}"
        )


def _shortened_lists(training: Training) -> dict[str, set[Variable]]:
    """Return the remaining members of each list that lost a weight, by that weight's name."""
    lists: dict[str, set[Variable]] = defaultdict(set)
    for variable, accesses in training.use.of.items():
        for read in accesses.reads:
            if SHORTENED_LIST_ATTR in read.node.proto.attr:
                lists[read.node.attr(SHORTENED_LIST_ATTR).s.decode()].add(variable)
    return lists


def _drops_its_gradients(training: Training) -> bool:
    """Return whether the function has a backward pass, and returns nothing that comes from it."""
    flow = training.flow
    results = (result.inputs[0] for graph in flow.live_graphs if flow.is_public(graph) for result in graph.results)
    returned = flow.upstream(results)
    return any(map(looks_backward, flow.live_nodes)) and not any(looks_backward(value.node) for value in returned)
