import pytest
import tensorflow as tf

from mprewrite.analysis.training.own_scaler import OwnScaler
from support.graphs import v1
from support.models import analysed, descend, loss_of, weight


def scaler(make_scale, unscale, is_gated=False):
    def build(x):
        w, scale = weight(), make_scale()
        gradient = unscale(tf.gradients(loss_of(x, w) * scale, w)[0], scale)
        if is_gated:
            tf.cond(tf.reduce_all(tf.math.is_finite(gradient)), lambda: descend(w, gradient), tf.no_op)
        else:
            descend(w, gradient)

    (step,) = analysed(build).training.steps
    return step.own_scaler


@pytest.mark.parametrize("is_gated", [True, False])
@pytest.mark.parametrize("unscale", [lambda g, scale: g / scale, lambda g, scale: g * (1 / scale)])
@pytest.mark.parametrize(
    ("make_scale", "description"),
    [
        (lambda: 128.0, "the constant 128"),
        (lambda: v1.placeholder(tf.float32, (), "fed"), "fed"),
        (lambda: weight("scale", (), trainable=False), "scale"),
    ],
)
def test_factor_that_is_divided_out_is_a_scaler(make_scale, description, unscale, is_gated):
    assert scaler(make_scale, unscale, is_gated) == OwnScaler(description, skips_bad_steps=is_gated)


@pytest.mark.parametrize(
    ("factor", "unscale"),
    [
        pytest.param(128.0, lambda g, scale: g, id="never divided"),
        pytest.param(128.0, lambda g, scale: g / 64, id="another divisor"),
        pytest.param(4.0, lambda g, scale: g / scale, id="too small to protect"),
        pytest.param(10.0, lambda g, scale: 0.1 * g + tf.zeros((8, 8)), id="a rate that cancels by chance"),
    ],
)
def test_other_factors_are_not(factor, unscale):
    assert scaler(lambda: factor, unscale) is None
