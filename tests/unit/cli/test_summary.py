"""The summary of a rewrite."""

import pytest
import tensorflow as tf

from mprewrite import Report
from mprewrite.report import Decision, Finding
from mprewrite.summary import rewrite_summary
from support.graphs import dense, rewritten


def lines(report, verbose=False):
    return [text.strip() for text, _ in rewrite_summary(report, verbose)]


def kept(report, verbose=False):
    printed = lines(report, verbose)
    return printed[printed.index("Kept in float32") + 1 :]


def test_one_large_matmul_comes_before_many_small_ones():
    def build(x):
        for i in range(3):
            x = tf.nn.softmax(dense(x, name=f"small{i}"))
        return dense(dense(dense(x), 32, name="wide"), 32, scale=1e6, name="large")

    report = rewritten(build, keep_float32=["small0", "small1", "small2"], skip=["rescale"]).report
    first, second = kept(report)[:2]
    assert "large" in first and "(67% of the work)" in first  # 32 * 32 of 4 * 8 * 8 + 8 * 32 + 32 * 32.
    assert second == "3 matmuls (12% of the work), such as small0: --keep-float32 small0"
    assert Report.from_json(report.to_json()).decisions == report.decisions


def test_reasons_fall_together_by_rule_and_idle_ops_are_left_out():
    rows = [(f"w{i}", "ReadVariableOp", "variable") for i in range(9)]
    rows += [("shape", "Reshape", "magnitude"), ("a", "Mul", "magnitude"), ("b", "Exp", "magnitude")]
    report = Report(decisions=[Decision("", name, op, "float32", f"why {name}", rule=rule) for name, op, rule in rows])
    report.decisions.append(Decision("__inference_internal_grad_fn_7", "s", "Sum", "float32", "why", rule="reduction"))
    assert kept(report) == ["2 ops, such as a: why a"]
    assert {"b (Exp): why b", "w8 (ReadVariableOp): why w8"} <= set(kept(report, verbose=True))


def test_one_of_a_thing_is_singular():
    report = Report(half_weights=1, decisions=[Decision("", "n", "Exp", "float32", str(i)) for i in range(7)])
    assert "casts    0 added; 1 weight stored as float16" in lines(report)
    assert kept(report)[-1].startswith("... and 1 more reason;")


def test_way_back_to_float32():
    report = Report(dtype="float32", changed=True, matmuls=4, bytes_before=1000, bytes_after=2000)
    assert lines(report)[1:] == ["matmuls  4 of 4 in float32", "size     1.0 kB -> 2.0 kB (2.00x)"]
    assert "nothing in half" in lines(Report(dtype="float32"))[1]


@pytest.mark.parametrize("verbose", [False, True])
def test_each_folded_variable_is_named_only_if_verbose(verbose):
    report = Report(changed=True, matmuls=1, half_matmuls=1)
    report.findings = [
        Finding("store-weights", "retired", "1 variable", "went"),
        Finding("store-weights", "removed", "gamma", "is gone"),
    ]
    text = "\n".join(lines(report, verbose))
    assert "1 variable" in text and ("gamma" in text) == verbose
