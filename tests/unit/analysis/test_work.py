import pytest
import tensorflow as tf

from mprewrite.analysis.multiply_adds import MultiplyAdds
from mprewrite.analysis.work import Work
from support.graphs import dense
from support.models import analysed, names, node


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda x: dense(x, 5, "y"), 4 * 8 * 5),
        (lambda x: tf.matmul(tf.ones((3, 4, 8)), tf.ones((3, 8, 5)), name="y"), 3 * 4 * 8 * 5),
        (lambda x: tf.nn.conv2d(tf.ones((1, 6, 6, 2)), tf.ones((3, 3, 2, 5)), 2, "SAME", name="y"), 9 * 9 * 2 * 5),
    ],
)
def test_multiply_adds(build, count):
    found = analysed(build)
    assert MultiplyAdds(found.flow, found.use).of(node(found, "y")) == count


def test_half_share_weighs_each_matmul_by_its_work():
    def build(x):
        dense(x, 2, "small")
        tf.matmul(tf.cast(x, tf.float16), tf.ones((8, 6), tf.float16), name="large")

    work = Work(analysed(build).flow)
    assert {heavy.name: share for heavy, share in work.shares().items()} == {"small": 0.25, "large": 0.75}
    assert (work.half_share(), work.out_of_reach()) == (0.75, [])


def test_integer_matmul_and_input_pipeline_are_no_work():
    def build(x):
        tf.matmul(tf.ones((2, 2), tf.int32), tf.ones((2, 2), tf.int32))
        tf.data.Dataset.from_tensors(x).map(dense)

    work = Work(analysed(build).flow)
    assert (work.heavy, work.half_share()) == ([], 0)


def test_matmul_in_a_function_that_no_pass_enters_is_out_of_reach():
    def build(x):
        body = tf.function(lambda x: dense(x, name="hidden"), autograph=False).get_concrete_function(x)
        body.add_to_graph()
        tf.raw_ops.RemoteCall(target="/cpu:0", args=[x], Tout=[tf.float32], f=body)

    assert names(Work(analysed(build).flow).out_of_reach()) == ["hidden"]
