import pytest
import tensorflow as tf

from mprewrite import UsageError
from mprewrite.analysis.endpoints import Input, find_endpoints
from mprewrite.ir.dtypes import FLOAT32
from support.graphs import dense, v1
from support.models import analysed, descend, loss_of, weight


def endpoints(found, signature=None):
    return [(e.name, list(e.inputs), list(e.outputs)) for e in find_endpoints(found.training, signature)]


def two_heads(x):
    hidden = dense(x, name="hidden")
    tf.exp(hidden, name="a"), tf.add(hidden, v1.placeholder(tf.float32, (), "bias"), name="b")


def test_loose_ends_are_the_outputs():
    assert endpoints(analysed(two_heads)) == [("outputs", ["x", "bias"], ["a", "b"])]


def test_summary_and_shape_neither_are_outputs_nor_hide_one():
    def build(x):
        y = dense(x, name="y")
        v1.summary.histogram("seen", y), tf.raw_ops.Shape(input=y)

    assert endpoints(analysed(build)) == [("outputs", ["x"], ["y"])]


def test_signature_replaces_the_loose_ends():
    found = analysed(two_heads)
    signature = found.model.programs[0].meta.signature_def["serve"]
    signature.inputs["features"].name, signature.outputs["scores"].name = "x:0", "a:0"
    (endpoint,) = find_endpoints(found.training, None)
    assert (endpoint.inputs, endpoint.outputs) == ({"features": Input("x:0", FLOAT32, (4, 8))}, {"scores": "a:0"})
    assert endpoints(found, "another") == []


def test_named_tensors_cut_the_graph():
    found = analysed(two_heads)
    found.model.programs[0].fed, found.model.programs[0].fetched = ["hidden"], ["a"]
    assert endpoints(found) == [("outputs", ["hidden"], ["a"])]


def test_tensor_in_a_loop_cannot_be_named():
    found = analysed(lambda x: tf.while_loop(lambda _: True, tf.exp, [x]))
    found.model.programs[0].fetched = ["while/Exp"]
    with pytest.raises(UsageError, match="inside a loop"):
        endpoints(found)


def test_training_step_comes_after_what_serves():
    found = analysed(lambda x: descend(w := weight(), tf.gradients(loss_of(x, w), w)[0]))
    described = [(list(e.outputs), e.targets, e.updated) for e in find_endpoints(found.training, None)]
    assert described == [(["loss"], [], []), (["loss"], ["update"], ["w"])]


def test_only_sorted_outputs_are_ranked():
    def build(x):
        hidden = dense(x)
        tf.exp(tf.math.top_k(hidden, 3).values, name="best"), tf.exp(hidden, name="all")

    (endpoint,) = find_endpoints(analysed(build).training, None)
    assert (list(endpoint.outputs), endpoint.ranked) == (["best", "all"], {"best"})
