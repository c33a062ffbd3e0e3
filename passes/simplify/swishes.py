"""Spelling a swish, x * sigmoid(x), so that runtimes fuse it."""

from __future__ import annotations

from functools import cache

import numpy as np
import tensorflow as tf

from mprewrite import ops
from mprewrite.analysis.scratch_graph import build_op
from mprewrite.edit.builder import Builder
from mprewrite.formats.checkpoints import private_session
from mprewrite.ir.captures import GRADIENT_ATTR, captures, gradient_rule
from mprewrite.ir.graph import ARGUMENT, Graph, Node, Value
from mprewrite.ir.tensors import constant_array
from mprewrite.passes.simplify.editor import COPIES, Editor, either_way

_X = np.array([-1e4, -30, -3, -0.5, 0, 0.7, 2, 30, 1e4], np.float32)
_GIVEN = np.array([3, -2, 1e4, 1e-3, -1, 1, -1e4, 5, 0.5], np.float32)  # Gradients, some of which a clip would change.


def drop_swish_gradients(editor: Editor) -> None:
    """Take the custom gradient off each x * sigmoid(x), unless it was saved and differs from the plain one.

    That gradient only saves memory in training.
    """
    markers = [node for node in editor.nodes({"IdentityN"}) if _ends_swish(node, editor)]
    rules = {marker: gradient_rule(marker) for marker in markers}
    plain = _plain_rules(set(filter(None, rules.values())), editor)
    for marker, rule in rules.items():
        if rule is None or rule in plain:
            editor.replace(marker.output, Builder.beside(marker).value("Identity", editor.source(marker.inputs[0])))


def fuse_swishes(editor: Editor) -> None:
    """Let each swish read its layer's result with no copy between them, so that oneDNN fuses the two."""
    for product in editor.nodes({"Mul"}):
        if (x := _swished(product, editor)) and x.node.op == "BiasAdd":
            builder = Builder.beside(product)
            editor.replace(product.output, builder.value("Mul", builder.value("Sigmoid", x), x))


def _swished(product: Node, editor: Editor) -> Value | None:
    """Return x, if the product is x * sigmoid(x)."""
    gates = ((editor.source(operand), editor.producer(gate, "Sigmoid")) for operand, gate in either_way(product))
    return next((x for x, gate in gates if gate and editor.source(gate.inputs[0]) is x), None)


def _ends_swish(marker: Node, editor: Editor) -> bool:
    product = editor.producer(marker.inputs[0], "Mul")
    is_custom = GRADIENT_ATTR in marker.proto.attr and not any(value.uses for value in marker.outputs[1:])
    return bool(product and is_custom and _swished(product, editor))


def _plain_rules(rules: set[Graph], editor: Editor) -> set[Graph]:
    """Return the rules that give swish's own derivative, as some numbers show."""
    if not rules:
        return set()
    captured, sigmoid = captures(editor.model), 0.5 + 0.5 * np.tanh(_X / 2)

    @cache
    def tensor(value: Value) -> object:
        node = value.node
        if node.op == "Const":
            return tf.constant(constant_array(node))
        if node.op in ops.ELEMENTWISE or node.op in COPIES:
            return build_op(node, list(map(tensor, node.inputs)))[0]
        if node.op != ARGUMENT:
            raise ValueError(node.op)
        if node is node.graph.arguments[0]:
            return tf.constant(_GIVEN)
        held = editor.source(captured.get(node, value)).node
        if held.op == "Const":
            return tensor(held.output)
        return tf.constant(np.float32(1) if editor.shapes.of(value) == () else sigmoid if held.op == "Sigmoid" else _X)

    with private_session() as session:
        gradients = {}
        for rule in rules:
            try:
                gradients[rule] = tensor(rule.results[0].inputs[0])
            except (ValueError, TypeError, IndexError):
                continue
        try:
            results = session.run(gradients)
        except tf.errors.OpError:
            return set()
    expected = _GIVEN * sigmoid * (1 + _X * (1 - sigmoid))
    return {rule for rule, got in results.items() if got.shape == _X.shape and np.allclose(got, expected, 1e-3, 1e-4)}
