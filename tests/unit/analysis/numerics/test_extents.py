import math

import pytest
import tensorflow as tf

from support.graphs import dense
from support.numerics import analyzed


def heads(h):
    return tf.reshape(h, [tf.shape(h)[0], tf.shape(h)[1], 2, -1])


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda h: tf.matmul(h, h, transpose_b=True), 8),
        (lambda h: tf.matmul(h, h, transpose_a=True), math.inf),
        (lambda h: tf.einsum("...tc,...uc->...tu", h, h), 8),
        (lambda h: tf.einsum("btc,btd->cd", h, h), math.inf),
        (lambda h: tf.matmul(heads(h), heads(h), transpose_b=True), 4),
        (lambda h: tf.matmul(rows := tf.reshape(h, [-1, 8]), rows, transpose_a=True), math.inf),
        (lambda h: tf.matmul(top := h[:, :5], tf.ones([1, 5, 2]), transpose_a=True) + 0 * top[0, 0, 0], 5),
        (lambda h: tf.nn.conv2d(h[:, None], tf.ones([1, 3, 8, 2]), 1, "SAME"), 24),
    ],
)
def test_length_that_a_matmul_sums_over(build, count):
    found = analyzed(lambda x: build(tf.nn.relu(dense(x))), shape=(None, None, 8))
    last = [term for term in found.terms if term.math.name == "MATMUL"][-1]
    assert found.ranges.extents.contracted(last) == count


def test_unknown_rank_is_no_evidence_of_a_long_sum():
    found = analyzed(lambda x: tf.matmul(x, x, name="product"), shape=None)
    assert found.ranges.extents.contracted(found.named["product"]) is None
