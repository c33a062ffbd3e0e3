"""What the default judgement notices, what it forgives, and the metrics that replace it."""

import numpy as np
import pytest

from mprewrite.judging.judge import Judge, Judgement, Observation, Results, allowances
from mprewrite.metric import assign_metrics
from support.graphs import normal

SCORES = normal(64, 6)
NOISE = 1 + normal(64, 6, seed=1, scale=3e-4)


def faults(expected, actual, metrics=None, ranked=()):
    expected, actual = (each if isinstance(each, dict) else {"y": each} for each in (expected, actual))
    assigned = assign_metrics(metrics or {}, [("s", name) for name in expected], 0.01)
    judged = Judge("s", 0.01, assigned, frozenset(ranked)).outputs(
        [Observation({}, Results(expected), Results(actual))]
    )
    return [judgement.label for judgement in judged if judgement.fault]


def half(array):
    return array.astype(np.float16).astype(np.float32)


def with_column(array, column):
    return np.concatenate([array, np.broadcast_to(np.float32(column), array[:, :1].shape)], 1)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -2e9, 1e30, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("rows", [1, 64])
def test_mask_hides_no_error(mask, rows):
    masked = np.float32(np.arange(6) > 3) * 1
    expected, close, far = (
        np.where(masked, s + np.float32(mask), s)[:rows] for s in (SCORES, SCORES * NOISE, SCORES * 1.1)
    )
    assert not faults(expected, close) and faults(expected, far) and faults(expected, SCORES[:rows])


RUINED = {
    "beside a large column": (with_column(SCORES, 500 * SCORES[:, :1]), with_column(SCORES * 1.3, 500 * SCORES[:, :1])),
    "in one row": (with_column(SCORES, 900), with_column(SCORES + 2 * (np.arange(64) == 7)[:, None], 900)),
    "on an offset": (SCORES + 3000, half(SCORES + 3000)),
    "on an offset, as a vector": (SCORES[:, 0] + 3000, half(SCORES[:, 0] + 3000)),
    "a probability beside pixels": (
        with_column(300 + 90 * SCORES, softmax(SCORES)[:, :1]),
        with_column(300 + 90 * SCORES, 0.2),
    ),
    "that is mostly zero": (with_column((SCORES - 1).clip(0), 300), with_column((SCORES - 1).clip(0) / 2, 300)),
    "that is constant": (with_column(with_column(SCORES, 300), 0.5), with_column(with_column(SCORES, 300), 1.5)),
    "in a few rows": (with_column(SCORES[:3], -500), with_column(SCORES[:3] * 1.3, -500)),
    "beside a NaN": (with_column(SCORES, np.nan), with_column(-SCORES, np.nan)),
}
SOUND = {
    "tiny probabilities": (
        softmax(SCORES - 5 * np.arange(6, dtype="f")),
        half(softmax(SCORES * NOISE - 5 * np.arange(6, dtype="f"))),
    ),
    "a unit that barely fires": (with_column(SCORES, np.eye(64, 1) * 1e-3), with_column(SCORES, np.eye(64, 1) * 2e-3)),
    "a constant column": (with_column(SCORES, 0.1), half(with_column(SCORES, 0.1))),
    "a saturated unit": (
        np.tanh(with_column(SCORES, 5 + SCORES[:, :1] / 4)),
        half(np.tanh(with_column(SCORES, 5 + SCORES[:, :1] / 4))),
    ),
    "large values, some near zero": (SCORES * 1e4, SCORES * 1e4 + 20),
    "too few rows to tell": (SCORES[:4] + 3000, half(SCORES[:4] + 3000)),
    "a number for float32's NaN": (with_column(SCORES, np.nan), with_column(SCORES, 7)),
}


@pytest.mark.parametrize("case", RUINED)
def test_ruined_column_is_noticed(case):
    assert faults(*(np.float32(array) for array in RUINED[case]))


@pytest.mark.parametrize("case", SOUND)
def test_sound_output_is_not_condemned(case):
    assert not faults(*(np.float32(array) for array in SOUND[case]))


def ranking(scores, k, form):
    ids = np.argsort(-scores, 1, kind="stable")[:, :k]
    top, boxes = np.take_along_axis(scores, ids, 1), 100 * np.abs(normal(scores.shape[1], 4))[ids]
    return {
        "ids and scores": {"ids": ids, "scores": top},
        "ids alone": {"ids": ids},
        "names and distances": {"ids": ids.astype(bytes).astype(object), "distances": 9 - top},
        "detections": {"boxes": boxes, "scores": top, "classes": np.float32(ids % 7)},
        "packed detections": {"rows": np.concatenate([boxes, top[..., None], np.float32(ids % 7)[..., None]], -1)},
    }[form]


@pytest.mark.parametrize("k", [5, 50])
@pytest.mark.parametrize(
    "form", ["ids and scores", "ids alone", "names and distances", "detections", "packed detections"]
)
def test_only_near_ties_may_swap(form, k):
    scores = normal(32, 2000)
    expected, close = (ranking(each, k, form) for each in (scores, scores + normal(32, 2000, seed=1, scale=4e-3)))
    assert faults(expected, close) and not faults(expected, close, ranked=expected)
    assert faults(expected, ranking(scores + normal(32, 2000, seed=1, scale=0.2), k, form), ranked=expected)
    first = next(iter(expected))
    assert faults(expected, expected | {first: expected[first][:, ::-1]}, ranked=expected)


def test_ties_that_half_itself_makes_are_not_forgiven():
    scores = 3000 + normal(32, 200)
    expected = ranking(scores, 10, "ids and scores")
    assert "s/ids" in faults(expected, ranking(half(scores), 10, "ids and scores"), ranked=expected)


def test_label_may_flip_only_where_its_scores_nearly_tie():
    scores, flipped = SCORES[:8].copy(), SCORES[:8].copy()
    scores[0, :2], flipped[0, :2] = (5, 4.999), (4.999, 5)
    expected, actual = (
        {"scores": s, "label": np.array(list("abcdef"), object)[s.argmax(1)]} for s in (scores, flipped)
    )
    assert not faults(expected, actual)
    assert faults(expected, actual | {"label": np.roll(actual["label"], 1)}) == ["s/label"]


@pytest.mark.parametrize(
    ("metric", "holds", "fails"),
    [
        ("error:0.2", SCORES * 1.1, SCORES * 1.3),
        ("TOP1", SCORES * 3, np.where(np.arange(64)[:, None] < 2, -SCORES, SCORES)),
        ("cosine:0.999", SCORES * 3, np.where(np.arange(64)[:, None] < 1, SCORES + 0.3, SCORES)),
        ("overlap:0.9", SCORES[:, ::-1], with_column(SCORES[:, 1:], 9)),
        (lambda expected, actual: (np.sign(expected) == np.sign(actual)).all(), SCORES * 3, SCORES + 1),
        ("top1:0", -SCORES, SCORES * np.float32(np.inf)),
    ],
)
def test_metric_replaces_the_default_judgement(metric, holds, fails):
    assert faults(SCORES, holds) and not faults(SCORES, holds, {"y": metric}) and faults(SCORES, fails, {"y": metric})


def test_most_specific_metric_applies():
    expected, actual = {"a": SCORES, "ab": SCORES, "b": SCORES}, dict.fromkeys(["a", "ab", "b"], -SCORES)
    assert faults(expected, actual, {"s/a": "error", "a": "ignore", "a*": "ignore", "*": "top1"}) == ["s/a", "s/b"]


def test_allowances_name_the_largest_tolerance_and_every_metric():
    small, large = (Judgement("s/y", error, "is off", needed_tolerance=error) for error in (0.0234, 0.105))
    ranked = Judgement("s/top k", 0.5, "is off", needed_metric="top1:0.9")
    assert allowances([ranked, large, small]) == "--tolerance 0.11 --metric 's/top k=top1:0.9'"
    assert allowances([]) == allowances([small, Judgement("s/z", np.inf, "is not finite")]) == ""
