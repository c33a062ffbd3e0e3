import pytest
import tensorflow as tf

from mprewrite.analysis.numerics.demands import Demand
from support.graphs import dense
from support.numerics import analyzed


@pytest.mark.parametrize(
    ("reader", "demand", "is_made"),
    [
        (lambda h: tf.sigmoid(h) / 2, Demand.RESOLUTION, True),
        (lambda h: tf.argmax(-h, 1), Demand.RESOLUTION, True),
        (lambda h: dense(tf.sigmoid(h)), Demand.RESOLUTION, False),
        (lambda h: tf.cast(h * 9 + 1, tf.int32), Demand.EXACT, True),
        (lambda h: tf.cast(dense(h), tf.int32), Demand.EXACT, False),
        (lambda h: tf.cast(dense(h[:, :3]), tf.int32), Demand.EXACT, True),
        (lambda h: tf.cast(h, tf.uint8), Demand.EXACT, False),
        (lambda h: tf.cos(h / 7), Demand.PHASE, True),
        (lambda h: 1 / (h * 2), Demand.NONZERO, True),
        (lambda h: 1 / tf.reduce_mean(h), Demand.NONZERO, False),
        (lambda h: tf.math.log(h * h), Demand.QUIET, True),
        (lambda h: tf.math.rsqrt(tf.reduce_mean(h * h)), Demand.QUIET, False),
        (lambda h: h**3 + 1, Demand.FINITE, True),
        (lambda h: tf.tanh(h**3 + 1), Demand.FINITE, False),
    ],
)
def test_demand_reaches_back(reader, demand, is_made):
    found = analyzed(lambda x: reader(dense(x, name="h")))
    assert (demand in found.demands[found.named["h"]]) == is_made


def test_output_asks_nothing_of_the_residual_stream():
    def build(x):
        stream = tf.add(first := dense(x, name="first"), dense(first), name="stream")
        return stream + dense(stream)

    found = analyzed(build)
    assert [Demand.RESOLUTION in found.demands[found.named[name]] for name in ("stream", "first")] == [True, False]
