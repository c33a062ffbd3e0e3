"""Faults that the largest element or the many rows would hide, and harmless differences that look like them."""

from functools import reduce

import numpy as np
import pytest

from mprewrite.judging.judge import Judge, Observation, Results, combined
from mprewrite.judging.updates import Change
from support.graphs import normal

ROWS = 64
WIDE = normal(ROWS, 6)


def fault(expected, actual, has_tails=None, examples=ROWS):
    """The first fault of outputs that are arrays or dicts of them."""
    expected, actual = (each if isinstance(each, dict) else {"y": each} for each in (expected, actual))
    judge = Judge("s", 0.01, {}, has_tails={} if has_tails is None else {"y": has_tails})
    judged = judge.outputs([Observation({}, Results(expected), Results(actual), examples=examples)])
    return next((each.fault for each in map(judge.with_rare_labels, judged) if each.fault), "")


def half(array):
    return array.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "large", "ruined", "named"),
    [
        ((ROWS, 3, 4), np.s_[:, 0], np.s_[:, 2], "[:, 2, "),
        ((ROWS, 3, 40, 40), np.s_[:, 0], np.s_[:, 1], "[:, 1, :, :]"),
        ((ROWS, 20, 3, 30), np.s_[:, :, 0], np.s_[:, :, 1], "[:, :, 1, :]"),
        ((3, ROWS, 300), np.s_[0], np.s_[1], "[1, :, :]"),
        ((ROWS, 3, 4, 40), np.s_[:, [0, 0, 0, 0, 1, 2], [0, 1, 2, 3, 0, 0]], np.s_[:, 2, 2], "[:, 2, 2, :]"),
        ((1, 6, 500), np.s_[:, :4], np.s_[:, 4], "[:, 4, :]"),
    ],
)
def test_ruined_channel_is_noticed_on_any_axis(shape, large, ruined, named):
    expected = normal(*shape)
    expected[large] *= 2000
    actual, examples = half(expected), ROWS if ROWS in shape else 1
    assert not fault(expected, actual, examples=examples)
    actual[ruined] *= -1
    assert named in fault(expected, actual, examples=examples)


def test_one_faint_example_is_no_channel():
    expected = normal(ROWS, 3, 4) * np.float32([1e-3] + [1] * (ROWS - 1))[:, None, None]
    assert not fault(expected, expected + normal(ROWS, 3, 4, seed=1, scale=1e-3))


@pytest.mark.parametrize("level", [0.0, 0.01, 1.0], ids=["blank", "faint", "still"])
def test_place_that_hardly_varies_is_not_held_to_its_own_spread(level):
    expected = normal(ROWS, 8, 8)
    expected[:, 0, :3] = level + expected[:, 0, :3] / 1000
    assert not fault(expected, expected + normal(ROWS, 8, 8, seed=1, scale=3e-3), has_tails=False)


@pytest.mark.parametrize(("rows", "values", "is_held"), [(8, 8, True), (ROWS, 12, True), (ROWS, 2, False)])
def test_small_column_with_few_values_is_held_to_its_own_size_unless_by_chance(rows, values, is_held):
    expected = np.column_stack([WIDE, 1e-3 * WIDE[:, 0] * (np.arange(ROWS) < values)])[:rows].astype(np.float32)
    assert not fault(expected, half(expected), False, rows)
    assert ("column 6" in fault(expected, expected * np.float32([1] * 6 + [0]), False, rows)) == is_held


@pytest.mark.parametrize("rows", [4, ROWS])
@pytest.mark.parametrize("tiny", [WIDE[:, 0], np.abs(WIDE[:, 0]), 5 + WIDE[:, 0], np.exp(2 * WIDE[:, 0]) / 20])
def test_column_in_tiny_units_is_held_to_its_own_size(tiny, rows):
    expected = np.column_stack([WIDE, 1e-8 * tiny])[:rows].astype(np.float32)
    assert not fault(expected, expected * np.float32(1.001), False, rows)
    assert "column 6" in fault(expected, half(expected), False, rows)


@pytest.mark.parametrize("has_tails", [True, None])
def test_tiny_probability_may_lose_its_digits(has_tails):
    expected = 1 / (1 + np.exp(np.float32([0, 0, 0, 0, 12, 18]) - WIDE))
    assert not fault(expected, half(expected), has_tails) and fault(expected, half(expected), has_tails=False)


def test_signed_tiny_column_beside_probabilities_is_no_tail():
    expected = np.column_stack([1 / (1 + np.exp(WIDE)), 1e-8 * WIDE[:, 0]]).astype(np.float32)
    assert "column 6" in fault(expected, half(expected), has_tails=True)


def alarms(rows, count=2000):
    return np.isin(np.arange(count), rows)


@pytest.mark.parametrize("form", [np.asarray, np.int32, lambda a: a[:, None], lambda a: np.where(a, b"fraud", b"fine")])
@pytest.mark.parametrize(
    ("before", "after", "saying"),
    [
        (range(12), range(11), ""),
        (range(12), range(1, 13), ""),
        (range(12), range(6), "in 6 of its 12 rows"),
        (range(1), [], "in 1 of its 1 rows"),
        (range(4), range(16), "to 12 rows besides its 4"),
        (range(1000), range(990), ""),
    ],
)
def test_rare_label_is_counted_by_its_own_rows(form, before, after, saying):
    found = fault(form(alarms(before)), form(alarms(after)))
    assert saying in found and bool(found) == bool(saying) and "fraud" not in found


def test_rare_flag_among_common_ones_is_counted_by_its_own_column():
    expected = np.column_stack([alarms(range(900)), alarms(range(8))])
    assert "of column 1" in fault(expected, expected & [True, False])


def test_chance_flips_among_many_classes_are_no_lost_label():
    random = np.random.default_rng(0)
    expected = random.zipf(1.3, 50_000) % 5000
    assert not fault(expected, np.where(random.random(expected.size) < 0.008, expected + 1, expected))


@pytest.mark.parametrize(("gap", "is_fault"), [(1e-3, False), (0.3, True)])
def test_alarm_may_flip_where_its_score_nearly_ties_with_the_threshold(gap, is_fault):
    scores = np.where(alarms(range(6)), 0.9, np.linspace(0, 0.4, 2000)).astype(np.float32)
    was, now = (np.where(alarms(range(6, 12)), np.float32(0.5 + sign * gap), scores) for sign in (1, -1))
    judged = fault({"y": was > 0.5, "score": was}, {"y": now > 0.5, "score": now})
    assert ("loses the label" in judged) == is_fault == bool(judged)


def test_rare_label_is_counted_over_all_windows():
    judge, pair = Judge("s", 0.01, {}), (alarms([0, 1]), alarms([0]))
    (window,) = judge.outputs([Observation({}, *(Results({"y": side}) for side in pair))])
    assert not judge.with_rare_labels(window).fault
    assert "5 of its 10 rows" in judge.with_rare_labels(reduce(combined, [window] * 5)).fault


GRADIENT = normal(32, 32)
NOISE = normal(32, 32, seed=1)


def update_fault(before, after, others=NOISE):
    """The fault of a step in which one variable changes like this, and two others as they should."""
    sides = ({"a": others, "b": others, "c": each} for each in (before, after))
    expected, actual = ({name: Change.between(0 * c, np.float32(c)) for name, c in side.items()} for side in sides)
    return Judge("s", 0.01, {}).updates([Observation({}, Results({}, expected), Results({}, actual))]).fault


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (GRADIENT, GRADIENT.T),
        (GRADIENT, np.roll(GRADIENT, 1, 0)),
        (GRADIENT, np.concatenate([GRADIENT[7::-1], GRADIENT[8:]])),
        (GRADIENT[0, :12], GRADIENT[1, :12]),
        (np.ones(4), -np.ones(4)),
        (normal(100, 100), normal(100, 100).T),
        (GRADIENT * (np.arange(32) < 4)[:, None], np.roll(GRADIENT * (np.arange(32) < 4)[:, None], 4, 0)),
    ],
    ids=["transposed", "shifted", "a few rows", "a bias", "a small bias", "large", "sparse"],
)
def test_gradient_in_the_wrong_place_is_noticed(before, after):
    assert "c moves in another direction" in update_fault(before, after)


@pytest.mark.parametrize("noise", [0.1, 1, 30])
@pytest.mark.parametrize("optimizer", [np.asarray, np.sign], ids=["sgd", "adam"])
def test_noise_on_a_faint_gradient_is_no_wrong_place(optimizer, noise):
    assert not update_fault(optimizer(GRADIENT), optimizer(GRADIENT + noise * NOISE), optimizer(NOISE))


def test_adam_may_flip_the_signs_of_a_small_bias():
    assert not update_fault(np.ones(4), np.float32([1, -1, -1, 1]), np.sign(NOISE))
