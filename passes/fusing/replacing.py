"""Putting a layer's new spelling in the place of its old ops, forward and backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mprewrite.ir.graph import Node, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.passes.fusing.editor import StepEditor
from mprewrite.passes.fusing.regions import Backward, Region
from mprewrite.passes.fusing.spelling import NodeWriter

_Part = tuple[tuple[Use, ...], Value]  # Some terms of a sum, and the tensor that stands for them.


def replace_region(region: Region, editor: StepEditor) -> None:
    """Write the new ops, give their results to the old ones' readers, and discard what no run needs any longer."""
    write = NodeWriter.beside(region.end.node, editor.shapes)
    spelled, backward = region.layer.build(write), write.for_gradients()
    changes = {old: _like(old, spelled.results[number], region, write) for old, number in region.results.items()}
    added = editor.place_at([region.end.node])
    sums: dict[Node, list[_Part]] = defaultdict(list)
    for each in region.backwards:
        gradients = _gated(spelled.gradients(backward, each.given), each, backward)
        for old, number in each.equal.items():
            changes[old] = _awaiting([old], _like(old, gradients[number], region, backward), region, backward)
        for terms, number in each.sums.items():
            total = _awaiting((use.value for use in terms), gradients[number], region, backward)
            sums[terms[0].node].append((terms, total))
        added += editor.place_at([*(value.node for value in each.equal), *(terms[0].node for terms in each.sums)])
    for node, parts in sums.items():
        _replace_terms(node, parts)
    for old, new in changes.items():
        if old.node in region.needed:
            editor.replace_ordered(old, new)
    editor.discard_ordered([*region.members, *added])


def _like(old: Value, new: Value, region: Region, write: NodeWriter) -> Value:
    shape = region.stated_shape(old)
    return new if shape is None else write.reshaped(new, shape)


def _awaiting(olds: Iterable[Value], new: Value, region: Region, write: NodeWriter) -> Value:
    """Return the new tensor, once all has run that the old ones waited for on their way."""

    def is_inside(node: Node) -> bool:
        return node in region.members and region.goes(node)

    behind = closure((old.node for old in olds), lambda node: filter(is_inside, node.predecessors()))
    given = [each.given.node for each in region.backwards]
    implied = {given[0], *given[0].controls} if len(given) == 1 else ()
    if awaited := [each for node in behind for each in node.controls if not (is_inside(each) or each in implied)]:
        new = write("Identity", new)
        new.node.add_control(*awaited)
    return new


def _gated(gradients: list[Value], backward: Backward, write: NodeWriter) -> list[Value]:
    """In TF1, make the weights' gradients wait for the input's: an update in place changes what that one reads."""
    if not backward.given.node.graph.is_top_level or 0 not in (*backward.equal.values(), *backward.sums.values()):
        return gradients
    gated = [write("Identity", gradient) for gradient in gradients[1:]]
    for gradient in gated:
        gradient.node.add_control(gradients[0].node)
    return [gradients[0], *gated]


def _replace_terms(total: Node, parts: list[_Part]) -> None:
    dropped = {use for terms, _ in parts for use in terms}
    terms = [*(use.value for use in total.reads() if use not in dropped), *(new for _, new in parts)]
    total.proto.attr["N"].i = len(terms)
    total.set_inputs(terms)
    total.refresh()
