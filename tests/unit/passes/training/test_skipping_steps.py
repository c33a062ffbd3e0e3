"""loss-scale, finite-check and conditional-apply, each on what the one before it leaves."""

import numpy as np
import pytest

from support.text_passes import Outcome

VARIABLE = """
    variable w: float32[2, 2]  # trainable
    graph []
      x = Placeholder() -> (float32[2, 2])
      w = VarHandleOp(dtype=float32, shape=[2, 2]) -> (resource)
      start = Const(value=[1.0, 0.0, 0.0, 1.0]) -> (float32[2, 2])
      w/Assign = AssignVariableOp(w, start) -> ()
      w/Read = ReadVariableOp(w) -> (float32[2, 2])
"""
GRADIENT = """
      read = ReadVariableOp(w) -> (float32[2, 2])
      y = MatMul(x, read) -> (float32[2, 2])
      ones = Const(value=[1.0]) -> (float32[])
      gradient_tape/dy = Mul(y, ones) -> (float32[2, 2])
      gradient_tape/dw = MatMul(x, gradient_tape/dy, transpose_a=True) -> (float32[2, 2])
"""
AT_TOP_LEVEL = VARIABLE + GRADIENT + "train = AssignSubVariableOp(w, gradient_tape/dw) -> ()"
IN_A_FUNCTION = f"""{VARIABLE}
      train = StatefulPartitionedCall(x, w, f=@step) -> ()
    function step
      x = _Arg() -> (float32[2, 2])
      w = _Arg() -> (resource)
      {GRADIENT}
      update = AssignSubVariableOp(w, gradient_tape/dw) -> ()  # always runs
"""
ALL = ("loss-scale", "finite-check", "conditional-apply")
SCALE = "ReadVariableOp(mprewrite_loss_scale)"
STATE = ["w/Read:0", *(f"mprewrite/{name}/Read/ReadVariableOp:0" for name in ("loss_scale", "skipped_steps"))]


def test_initial_gradient_is_multiplied_by_the_scale_and_the_update_divided():
    outcome = Outcome(IN_A_FUNCTION, "loss-scale")
    outcome.assert_among_changes(f"""
        variable mprewrite/loss_scale: float32[]
        gradient_tape/dy = Mul(y, Mul(ones, {SCALE})) -> (float32[2, 2])
        update = AssignSubVariableOp(w, RealDiv(gradient_tape/dw, {SCALE})) -> ()  # always runs
    """)
    assert not any(line.startswith(("y = ", "read = ")) for line in outcome.changes())


def test_gradient_that_is_fetched_by_name_is_unscaled():
    with Outcome(AT_TOP_LEVEL, "loss-scale").session() as session:
        session.run(["w/Assign", "mprewrite/init"])
        assert session.run("gradient_tape/dw:0", {"x:0": np.eye(2) / 2}).tolist() == [[0.25, 0], [0, 0.25]]


def test_flag_tests_the_squares_of_the_unscaled_gradient():
    outcome = Outcome(IN_A_FUNCTION, "loss-scale", "finite-check", min_scale=1)
    outcome.assert_among_changes(f"""
        mprewrite/gradients_are_finite = Identity(IsFinite(L2Loss(RealDiv(gradient_tape/dw, {SCALE})))) -> (bool)
        update = AssignSubVariableOp(w, RealDiv(gradient_tape/dw, {SCALE})) -> ()  # always runs
    """)


@pytest.mark.parametrize(
    ("text", "switches", "ifs"), [(AT_TOP_LEVEL, 1, 0), (IN_A_FUNCTION, 0, 1)], ids=["top level", "function"]
)
def test_overflow_skips_the_update_and_halves_the_scale(text, switches, ifs):
    outcome = Outcome(text, *ALL, initial_scale=8, growth_steps=2)
    assert (outcome.count("Switch"), outcome.count("If")) == (switches, ifs)
    states = []
    with outcome.session() as session:
        session.run(["w/Assign", "mprewrite/init"])
        for size in (1e30, 0.5, 0.5):
            session.run("train", {"x:0": size * np.eye(2)})
            w, scale, skipped = session.run(STATE)
            states.append((w[0, 0], scale, skipped))
    assert states == [(1, 4, 1), (0.75, 4, 1), (0.75**2, 8, 1)]


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"loss_scale": "none"}], ids=["bfloat16", "none"])
def test_step_is_left_alone_without_a_scale(options):
    Outcome(IN_A_FUNCTION, *ALL, **options).assert_unchanged()


def test_gradient_that_feeds_no_update_is_left_alone():
    Outcome(VARIABLE + GRADIENT, *ALL).assert_unchanged()


def test_write_that_no_gradient_feeds_is_left_alone():
    text = VARIABLE.replace("  # trainable", "") + "count = AssignAddVariableOp(w, x) -> ()"
    Outcome(text, *ALL).assert_unchanged()
