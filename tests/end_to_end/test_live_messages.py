"""A live function's report, errors and warnings are short, and name options."""

import pytest
import tensorflow as tf

import mprewrite
from mprewrite.flags import naming_options
from support.live import mixed, stepper
from support.trainers import Net, X, Y


def test_report_prints_as_a_short_summary():
    def deep(x):
        for _ in range(60):
            x = tf.nn.softmax(x @ net.w1)
        return x

    net = Net()
    predict = mixed(deep, keep_float32=["matmul_1"])
    predict(X)
    text = str(predict.report)
    assert f"{predict.report.half_matmuls} of 60 in half" in text and "keep_float32=['matmul_1']" in text
    assert len(text) < 1500 and len(repr(predict.report)) < 100 and "--" not in text and "not written" not in text


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"keep_float32": ["no where"]}, r"^keep_float32=\['no where'\] matches no.* `dump_after=\['repair-dtypes'\]`"),
        ({"force_half": ["AssignAddVariableOp"]}, r"^force_half=\['AssignAddVariableOp'\] cannot hold"),
        ({"keep_float32": ["MatMul"], "min_half_share": 0.5}, r"^min_half_share=0.5 is not met.*in half\.$"),
    ],
)
def test_errors_name_options(options, saying):
    with pytest.raises(mprewrite.MprewriteError, match=saying) as caught:
        stepper(**options)[1](X, Y)
    assert "--" not in str(caught.value)


def test_the_dump_that_an_error_recommends_exists():
    step = stepper(dump_after=["repair-dtypes"])[1]
    step(X, Y)
    assert "MatMul" in step.report.dumps["repair-dtypes"]


def test_warnings_name_options():
    step = stepper(loss_scale="none", initial_scale=None)[1]
    with pytest.warns(RuntimeWarning, match="as loss_scale='none' asks"):
        step(X, Y)
    assert "warning: gradients are float16 and unscaled, as loss_scale='none' asks" in str(step.report)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Drop --loss-scale.", "Drop loss_scale."),
        ("--target gpu or --force-half overrides this", "target='gpu' or force_half overrides this"),
        ("use a tape, or --dtype bfloat16", "use a tape, or dtype='bfloat16'"),
        ("--keep-float32 a--skip* names it; --no-xla", "keep_float32=['a--skip*'] names it; xla=False"),
        ("--keep-float32 and a--dtype --other", "keep_float32 and a--dtype --other"),
    ],
)
def test_flags_become_keywords(text, expected):
    assert naming_options(text, mprewrite.Options(keep_float32=["a", "a--skip*"])) == expected
