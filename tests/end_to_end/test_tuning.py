"""--tune and --min-speedup. Where a test needs a certain winner, it sets the times that the race reports."""

import json

import numpy as np
import pytest
import tensorflow as tf

import mprewrite
from mprewrite.cli.arguments import parse
from mprewrite.cli.config import options_of
from mprewrite.cli.main import main
from mprewrite.errors import RunFailed
from mprewrite.flags import as_flags
from mprewrite.ir.dtypes import HALVES
from mprewrite.ir.graph import XLA_ATTR
from mprewrite.runtime.machine import Machine
from support.graphs import error, findings, normal
from support.saved import convert, save_module, serve_object

X = normal(64, 32)


@pytest.fixture
def model(tmp_path):
    kernels = {"w": normal(32, 64, scale=0.2), "v": normal(64, 4, scale=0.2)}
    return save_module(tmp_path, lambda m, x: tf.nn.relu(x @ m.w * 0.7) @ m.v, X, **kernels)


def tune(model, **options):
    return convert(model, on_virtual_gpu=False, **{"tune": True, "verify": True, "samples": X, **options})


def chosen(report):
    (form,) = [form for form in report.candidates if form.chosen]
    return form


@pytest.fixture
def set_times(monkeypatch):
    """Give the machine bfloat16, and make a form's time a function of whether it is half, frozen and compiled."""

    def set_times(seconds):
        def race(self, models, trials):
            def traits(model):
                nodes = list(model.nodes())
                is_half = any(value.dtype in HALVES for node in nodes for value in node.outputs)
                return is_half, not model.variables, any(node.attr(XLA_ATTR).b for node in nodes)

            return [[time] if (time := seconds(*traits(each.model))) else RunFailed("no kernel") for each in models]

        monkeypatch.setattr(Machine, "race", race)
        monkeypatch.setattr(Machine, "fast_halves", ["bfloat16"])

    return set_times


def test_the_written_form_is_the_fastest_that_holds_and_its_flags_rebuild_it(tmp_path, model, capsys):
    np.save(tmp_path / "x.npy", X)
    samples = ["--samples", str(tmp_path / "x.npy")]
    assert main([str(model), str(tmp_path / "tuned"), "--tune", "--tolerance", "0.02", *samples]) == 0
    report = mprewrite.Report.from_json((tmp_path / "tuned" / "mprewrite-report.json").read_text())
    verified = [form for form in report.candidates if form.verdict == "verified"]
    assert report.verdict == "verified"
    assert report.speedup >= 1
    assert any(form.half_work_share == 0 and form.error == 0 for form in verified)
    assert 0 < chosen(report).milliseconds <= 1.03 * min(form.milliseconds for form in verified)
    assert " ".join(chosen(report).flags) in " ".join(capsys.readouterr().out.split())
    assert main([str(model), str(tmp_path / "again"), *samples, *chosen(report).flags]) == 0
    np.testing.assert_array_equal(*(serve_object(tmp_path / name, x=X) for name in ("tuned", "again")))
    assert "candidates" not in json.loads((tmp_path / "again" / "mprewrite-report.json").read_text())


@pytest.mark.parametrize(
    ("seconds", "flags"),
    [
        (lambda half, frozen, xla: 1.0, "--dtype float32"),
        (lambda half, frozen, xla: 1 + half - 0.5 * frozen + xla, "--dtype float32 --freeze"),
        (lambda half, frozen, xla: 1 - 0.5 * half + xla, "--dtype bfloat16 --target cpu"),
        (lambda half, frozen, xla: 1 - 0.5 * half - 0.2 * xla, "--dtype bfloat16 --target cpu --xla"),
        (lambda half, frozen, xla: None if xla else 1 - 0.5 * half, "--dtype bfloat16 --target cpu"),
    ],
)
def test_the_times_decide(model, set_times, seconds, flags):
    set_times(seconds)
    out, report = tune(model)
    assert " ".join(chosen(report).flags) == flags
    assert report.verdict == "verified"
    assert error(serve_object(model, x=X), serve_object(out, x=X)) <= 0.01
    assert (report.compiled_work_share > 0) == ("--xla" in flags)


def test_a_faster_form_above_the_tolerance_is_shown_and_not_written(model, set_times):
    set_times(lambda half, frozen, xla: 1 - 0.5 * half + xla)
    out, report = tune(model, tolerance=1e-5)
    (looser,) = [form for form in report.candidates if form.verdict == "above tolerance"]
    assert error(serve_object(model, x=X), serve_object(out, x=X)) <= 1e-5
    assert (looser.half_work_share, looser.milliseconds) == (1, 500)
    options = options_of(parse(["in.pb", "out", *looser.flags])[1])
    again = convert(model, **{**vars(options), "samples": X})[1]
    assert (again.verdict, again.half_work_share) == ("verified", 1)
    assert max(again.errors.values()) == looser.error


def test_flags_and_gates_narrow_the_choice(model, set_times):
    set_times(lambda half, frozen, xla: 1 + half - 0.5 * frozen - 0.2 * xla)
    assert chosen(tune(model, freeze=False, xla=False)[1]).flags == ["--dtype", "float32", "--no-freeze", "--no-xla"]
    assert not any("--freeze" in form.flags for form in tune(model, weights="float32", xla=False)[1].candidates)
    report = tune(model, min_half_share=0.9, xla=False)[1]
    assert report.half_work_share == 1
    assert any("slower than the input" in finding.detail for finding in findings(report, "warning"))


def test_samples_of_many_shapes_are_not_compiled(tmp_path, set_times):
    set_times(lambda half, frozen, xla: 1 - 0.9 * xla)
    module = tf.Module()
    module.w = tf.Variable(normal(8, 8))
    module.serve = tf.function(lambda x: {"y": tf.tanh(x @ module.w)}, [tf.TensorSpec((None, None, 8), name="x")])
    tf.saved_model.save(module, str(tmp_path / "model"), module.serve)
    report = tune(tmp_path / "model", samples=[{"x": normal(2, length, 8)} for length in (3, 5)])[1]
    assert "--xla" not in chosen(report).flags
    assert [finding.subject for finding in findings(report, "untried")] == ["--xla"]


def test_min_speedup_gates_on_the_measured_speed(tmp_path, model):
    assert tune(model, tune=False, min_speedup=0.001)[1].speedup > 0.001
    with pytest.raises(mprewrite.GateError, match="--min-speedup 1000 is not met") as unmet:
        mprewrite.rewrite(model, tmp_path / "out", mprewrite.Options(min_speedup=1000, samples=X))
    assert 0 < unmet.value.report.speedup < 1000
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("timing", [{"tune": True}, {"min_speedup": 1}])
def test_what_cannot_be_timed_is_refused(model, timing):
    with pytest.raises(mprewrite.UsageError, match="--no-verify forbids"):
        mprewrite.Options(verify=False, **timing)
    if not tf.config.list_physical_devices("GPU"):
        with pytest.raises(mprewrite.UsageError, match="no GPU"):
            convert(model, target="gpu", verify=True, **timing)


@pytest.mark.parametrize(
    ("fast", "options", "advice"),
    [
        (["bfloat16"], {}, "float16 is for a GPU; for this CPU, use --target cpu or --tune."),
        (["bfloat16"], {"target": "cpu"}, ""),
        ([], {"target": "cpu"}, "TensorFlow has no fast bfloat16 on this CPU; for this machine, use --tune."),
    ],
)
def test_a_run_on_a_cpu_says_what_suits_it(model, monkeypatch, fast, options, advice):
    monkeypatch.setattr(Machine, "fast_halves", fast)
    monkeypatch.setattr(Machine, "device", "CPU")
    assert convert(model, verify=True, **options)[1].advice == advice


def test_flags_spell_the_options_that_they_parse_to():
    options = mprewrite.Options(
        dtype="bfloat16",
        freeze=False,
        xla=True,
        keep_float32=["a b", "Softmax"],
        outputs="y:0",
        columns=["x, in m", "y"],
        pixel_range=(-1, 1),
        tolerance=0.05,
        metrics={"y": "top1:0.9"},
        loss_scale="128",
        verify=False,
        onnx=True,
    )
    assert options_of(parse(["in.pb", "out", *as_flags(options)])[1]) == options
