import tensorflow as tf

from mprewrite.analysis.flow import Flow, executed
from support.graphs import graph_of, normal
from support.models import analysed, model_from, names, node, tensor


@tf.function(autograph=False)
def first_negated(a, b):
    return tf.negative(a, name="negated"), tf.identity(b, name="copied")


def calling(x):
    first, second = first_negated(x, tf.constant(1.0, name="other"))
    tf.exp(first, name="first"), tf.exp(second, name="second")


def test_each_argument_reaches_only_its_own_result():
    found = analysed(calling)
    reached = found.flow.downstream([tensor(found, "x")])
    assert [value.node.op for value in reached] == ["Placeholder", "_Arg", "Neg", "Identity", "PartitionedCall", "Exp"]
    assert tensor(found, "first") in reached and tensor(found, "second") not in reached
    sources = found.flow.upstream([tensor(found, "second")])
    assert names(value for value in sources if value.node.graph.is_top_level) == ["PartitionedCall", "other", "second"]


def test_shape_carries_no_numbers():
    model = model_from(graph_of(lambda x: tf.cast(tf.shape(x), tf.float32), x=normal(4, 8)))
    x = model.programs[0].main.find("x")
    assert list(Flow(model).downstream([x])) == [x]


def test_copies_end_at_arithmetic():
    found = analysed(lambda x: tf.identity(tf.exp(tf.reshape(x, [-1], name="flat")), name="later"))
    assert names(found.flow.copies([tensor(found, "x")])) == ["flat", "x"]


def test_loop_carries_a_tensor_into_other_variables():
    def build(x):
        zeros = tf.zeros((4, 8))
        ends = tf.while_loop(lambda *_: True, lambda a, b, c: (a, -a, c), (x, zeros, zeros))
        for name, end in zip("abc", ends, strict=True):
            tf.exp(end, name=name)

    found = analysed(build, old_control_flow=False)
    reached = found.flow.downstream([tensor(found, "x")])
    assert names(value for value in reached if value.node.op == "Exp") == ["a", "b"]


def test_input_pipeline_is_not_live():
    found = analysed(lambda x: tf.data.Dataset.from_tensors(x).map(tf.exp))
    (program,) = found.model.programs
    assert program.functions and list(found.flow.live_graphs) == [program.main]


def test_nothing_behind_a_fed_tensor_is_executed():
    found = analysed(lambda x: tf.exp(tf.negative(x, name="middle"), name="y"))
    assert names(executed([node(found, "y")])) == ["middle", "x", "y"]
    assert names(executed([node(found, "y")], [tensor(found, "middle")])) == ["y"]
