import pytest
import tensorflow as tf

from mprewrite.analysis.variables.schedules import Schedules
from support.models import analysed, names, tensor, weight


def schedules(rate_of):
    def build(x):
        step = tf.raw_ops.ReadVariableOp(
            resource=weight("step", (), dtype=tf.int64, trainable=False).handle, dtype=tf.int64, name="now"
        )
        rate = rate_of(tf.cast(step, tf.float32, name="time"), x)
        tf.exp(rate, name="only_fetched")
        tf.raw_ops.ResourceApplyGradientDescent(var=weight(shape=(4, 8)).handle, alpha=rate, delta=x)

    found = analysed(build)
    return found, Schedules(found.flow, found.use)


@pytest.mark.parametrize(
    ("rate_of", "stepping", "is_schedule"),
    [
        pytest.param(lambda time, x: tf.pow(0.9, time, name="rate"), ["now", "rate", "time"], True, id="decay"),
        pytest.param(lambda time, x: tf.constant(0.1, name="rate"), [], True, id="constant"),
        pytest.param(lambda time, x: tf.divide(x[0, 0], time, name="rate"), ["now", "time"], False, id="from data"),
    ],
)
def test_schedule_needs_no_data_and_feeds_an_update(rate_of, stepping, is_schedule):
    found, result = schedules(rate_of)
    assert (names(result.stepping), result.holds(tensor(found, "rate"))) == (stepping, is_schedule)
    assert not result.holds(tensor(found, "only_fetched"))
