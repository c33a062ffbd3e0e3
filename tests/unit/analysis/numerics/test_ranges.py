import numpy as np
import pytest
import tensorflow as tf

from mprewrite.analysis.numerics.estimates import Trait
from support.graphs import dense, normal
from support.numerics import analyzed


def variance(h):
    return tf.reduce_mean(tf.square(h), -1, True)


@pytest.mark.parametrize(
    ("build", "degree", "is_wide"),
    [
        (lambda h: h * tf.identity(h), 2, True),
        (lambda h: h * h * h, 3, True),
        (lambda h: h[:, :4] * h[:, :4], 2, True),
        (lambda h: h[:, None] * h[:, :, None], 2, True),
        (lambda h: h[:, :4] * h[:, 4:], 1, False),
        (lambda h: h * tf.sigmoid(h), 1, False),
        (lambda h: h * tf.minimum(tf.nn.relu(h + 3), 6), 1, False),
        (lambda h: tf.sqrt(variance(h)), 1, False),
        (lambda h: tf.math.rsqrt(variance(h) + 1e-12), -1, True),
        (lambda h: tf.math.rsqrt(variance(h) + 1e-5), -1, False),
        (lambda h: tf.math.rsqrt(variance(h + normal(8)) + 1e-12), -1, False),
        (lambda h: h / tf.sqrt(variance(h)), 0, False),
        (lambda h: (h * normal(8)) * variance(h) ** -0.5, 0, False),
        (lambda h: tf.reduce_sum(h, 0), 1, True),
        (lambda h: tf.reduce_sum(h, 1), 1, False),
        (lambda h: tf.reduce_sum(h, 0) / tf.cast(tf.shape(h)[0], tf.float32), 1, False),
    ],
)
def test_growth(build, degree, is_wide):
    found = analyzed(lambda x: build(dense(x))).y
    assert (found.degree, found.is_wide) == (degree, is_wide)


def test_constants_are_folded_however_they_are_spelled():
    assert analyzed(lambda x: -(1 / tf.constant(-4.0)) - tf.sqrt(9.0)).y.scalar == -2.75


def test_mask_is_large_until_something_removes_it():
    def masked(x):
        return dense(x) + (1 - x) * -1e9

    assert analyzed(masked).y.largest == pytest.approx(1e9)
    assert analyzed(lambda x: tf.nn.relu(masked(x))).y.largest < 10
    assert analyzed(lambda x: tf.nn.softmax(masked(x))).y.largest == 1


def test_gains_of_ordinary_layers_do_not_compound():
    assert analyzed(lambda x: dense(dense(dense(dense(x, scale=20), scale=20), scale=20), scale=20)).y.largest < 100


def test_measurement_seeds_the_analysis():
    found = analyzed(lambda x: dense(x, name="large") * 0.5, measured={("", "large"): 1e6})
    assert found.y.largest == 5e5


@pytest.mark.parametrize(("offset", "is_large"), [([0] * 7 + [50], True), ([0.5] * 8, False)])
def test_offset_is_judged_column_by_column(offset, is_large):
    assert analyzed(lambda x: dense(x) + np.float32(offset)).y.has(Trait.OFFSET) == is_large


def test_fact_that_arises_in_a_loop_reaches_its_start():
    def build(x):
        return tf.while_loop(lambda i, a, b: i < 9, lambda i, a, b: (i + 1, b, tf.square(dense(a))), (0, x, x))[1]

    assert analyzed(build).y.degree == analyzed(build, old_control_flow=False).y.degree == 2


@pytest.mark.parametrize("constant", [np.zeros((0, 8)), np.full((1, 8), -np.inf), [[np.nan] + [3e38] * 7]])
def test_odd_constants_give_finite_estimates(constant):
    assert np.isfinite(analyzed(lambda x: tf.square(dense(x) * np.float32(constant)) ** 9 / 0.0).y.largest)
