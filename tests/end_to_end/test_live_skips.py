"""The warning that a live function keeps losing a share of its steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from mprewrite.live import skips
from support.live import assert_moved_alike, compiled, dense, float32_weights, mixed, stepper
from support.trainers import POISON, Net, X, Y, plain_step

pytestmark = pytest.mark.filterwarnings("error:mprewrite")
LOST = r"\d+ of the last \d+ steps were skipped.*NaN or infinity.*keep_float32"


def take(step, steps, is_bad):
    for i in range(steps):
        step(X, POISON if is_bad(i) else Y)


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize("period", [5, 2, 10])
@pytest.mark.parametrize("options", [{}, {"loss_scale": 8}, {"initial_scale": 2.0**10, "min_scale": 1e-30}])
def test_losing_a_share_of_the_steps_warns_once(period, options):
    net, step = stepper(**{"initial_scale": None, **options})
    with pytest.warns(RuntimeWarning, match=LOST) as caught:
        take(step, 200, lambda i: i % period == 0)
    assert len(caught) == 1 and int(net.count) + int(step.skipped_steps) == 200


@pytest.mark.sweep(quick=1)
@pytest.mark.parametrize(
    ("library", "settings"),
    [
        (keras, {"steps_per_execution": 8, "jit_compile": True}),
        (keras, {"jit_compile": True}),
        (keras, {"steps_per_execution": 200}),
        (tf_keras, {"steps_per_execution": 4}),
    ],
)
def test_fit_warns(library, settings):
    x = np.tile(X, (13, 1))[:200]
    x[::5, 0] = np.nan
    model = compiled(library, dense, **settings)
    model.train_step = mixed(model.train_step)
    with pytest.warns(RuntimeWarning, match=LOST):
        model.fit(x, np.tile(Y, (13, 1))[:200], batch_size=1, shuffle=False, verbose=0)
    assert np.isfinite(model.get_weights()[0]).all()


def test_skips_that_come_in_bursts_warn():
    with pytest.warns(RuntimeWarning, match=LOST):
        take(stepper()[1], 600, lambda i: 55 <= i % 150 < 95 and i % 2)


@pytest.mark.parametrize("period", [4, 100])
def test_steps_in_a_loop_are_counted_one_by_one(period, recwarn):
    def epoch(net, x, y):
        for i in tf.range(200):
            plain_step(net, x, tf.where(i % period == 1, POISON, y))

    step = stepper(epoch)[1]
    for _ in range(1 if period == 4 else 12):
        step(X, Y)
    assert ["50 of the last 200" in str(each.message) for each in recwarn] == [True] * (period == 4)


def test_scale_that_keeps_falling_below_one_warns():
    with pytest.warns(RuntimeWarning, match="nothing is being learned.*scale that is now"):
        take(stepper(min_scale=1e-30)[1], 60, lambda i: True)


def test_second_set_of_variables_is_watched():
    first, second = Net(), Net()
    step = mixed(lambda x, y: (plain_step(first, x, Y), plain_step(second, x + 0 * first.w1[0], y)))
    with pytest.warns(RuntimeWarning, match=LOST):
        take(step, 120, lambda i: i % 2)


@pytest.mark.sweep(quick=2)
@pytest.mark.parametrize(
    ("options", "is_bad"),
    [
        ({"initial_scale": 2.0**100}, lambda i: False),
        ({"initial_scale": 2.0**20, "growth_steps": 1}, lambda i: False),
        ({"initial_scale": 2.0**20, "growth_steps": 4}, lambda i: False),
        ({}, lambda i: i % 50 == 0),
        ({}, lambda i: 100 <= i < 109),
    ],
    ids=["settling", "always-growing", "growing", "rare", "burst"],
)
def test_normal_skips_do_not_warn(options, is_bad):
    net, step = stepper(**options)
    take(step, 300, is_bad)
    assert int(step.skipped_steps) >= 6
    assert_moved_alike(Net().weights, float32_weights(int(net.count)), net.weights)


def test_restored_count_of_skips_does_not_warn():
    step = stepper()[1]
    for _ in range(4):
        step.skipped_steps.assign_add(1000)
        take(step, 50, lambda i: False)


def test_counts_are_not_read_on_every_step(monkeypatch):
    step, checks, judge = stepper()[1], [], skips._judge
    monkeypatch.setattr(skips, "_judge", lambda *given: checks.append(1) or judge(*given))
    take(step, 100, lambda i: False)
    assert len(checks) == 10
