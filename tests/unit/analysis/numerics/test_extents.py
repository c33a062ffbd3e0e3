import math

import pytest
import tensorflow as tf

from support.graphs import dense, normal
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


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda h: tf.matmul(h, h, transpose_b=True), 8),
        (lambda h: tf.matmul(h, tf.linalg.matrix_transpose(h)), 8),
        (lambda h: tf.matmul(h, h, transpose_a=True), math.inf),
        (lambda h: tf.einsum("...tc,...td->...cd", h, h), math.inf),
        (lambda h: tf.reduce_sum(h, -1), 8),
        (lambda h: tf.reduce_sum(h[..., 0], -1), math.inf),
        (lambda h: tf.reduce_sum(h, 1), math.inf),
        (lambda h: tf.reduce_sum(h), math.inf),
    ],
)
def test_behind_an_unknown_rank_only_the_features_are_few(build, count):
    found = analyzed(lambda x: build(tf.nn.relu(x @ normal(4, 8))), shape=None)
    extents, (last,) = found.ranges.extents, found.named["y"].operands
    assert (extents.reduced if last.math.name == "SUM" else extents.contracted)(last) == count
