import pytest
import tensorflow as tf

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.sizes import NOMINAL_DIMENSION, Sizes
from support.graphs import graph_of, normal
from support.models import analysed, model_from, tensor


def test_stated_shapes_are_exact():
    found = analysed(lambda x: tf.tile(x, [3, 1], name="y"))
    assert Sizes(found.flow, found.use).elements(tensor(found, "y")) == 96


@pytest.mark.parametrize(("build", "elements"), [(tf.exp, NOMINAL_DIMENSION * 8), (tf.reduce_sum, 8)])
def test_unstated_sizes_are_carried_forward(build, elements):
    found = Analyses(model_from(graph_of(lambda x: build(x), x=normal(4, 8))))
    assert Sizes(found.flow, found.use).elements(tensor(found, "y")) == elements


@pytest.mark.parametrize("old_control_flow", [True, False])
def test_only_a_loop_body_repeats(old_control_flow):
    found = analysed(lambda x: tf.while_loop(lambda _: True, tf.exp, [tf.sin(x)]), old_control_flow)
    sizes = Sizes(found.flow, found.use)
    repeats = {node.op: sizes.repeats(node) for node in found.flow.live_nodes}
    assert (repeats["Sin"], repeats["Exp"]) == (1, 16)
