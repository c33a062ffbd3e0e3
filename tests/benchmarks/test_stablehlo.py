"""The GPU benchmark's two commands, on the CPU. The second runs where there is JAX and no TensorFlow."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import write_stablehlo
from drawing import describe, draw
from networks import HERE
from stablehlo_folder import StablehloFolder
from training_step import save_training_step

JAX_PYTHON = Path(__file__).parents[2] / ".venv" / "jax" / "bin" / "python"
FORMS = ["float32", "grappler", "mprewrite", "mprewrite-xla"]
needs_jax = pytest.mark.skipif(not JAX_PYTHON.exists(), reason="needs the JAX environment of `make test-slow`")


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    return tmp_path_factory.mktemp("networks")


@pytest.fixture(scope="module")
def write(networks):
    if tf.__version__.startswith("2.16."):
        pytest.skip("this TensorFlow cannot lower a function to StableHLO")

    def run(folder, *arguments):
        return write_stablehlo.main([str(folder), "--networks", str(networks), "--flags=--no-verify", *arguments])

    return run


@pytest.fixture(scope="module")
def digits_folder(write, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stablehlo")
    assert write(folder, "--models", "digits") == 0
    return folder


@pytest.fixture
def folder(digits_folder, tmp_path):
    return StablehloFolder(shutil.copytree(digits_folder, tmp_path / "stablehlo"))


def time_forms(folder, *arguments):
    results = folder.path / "results.json"
    command = [JAX_PYTHON, HERE / "time_stablehlo.py", folder.path, results, "--rounds", "2", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return process, json.loads(results.read_text()) if results.exists() else None


@pytest.mark.slow
def test_grappler_casts_float32_weights_and_mprewrite_stores_half_ones(folder):
    forms = folder.manifest()["digits"]
    dtypes = {label: {argument["dtype"] for argument in form["arguments"]} for label, form in forms.items()}
    assert [dtypes[label] for label in FORMS] == 2 * [{"float32"}] + 2 * [{"float32", "float16"}]
    assert ["xf16>" in folder.program("digits", label) for label in FORMS] == [False, True, True, True]


@pytest.mark.slow
def test_a_form_is_added_under_its_label_and_the_others_stay(folder, write, monkeypatch):
    before = folder.manifest()["digits"]
    monkeypatch.setattr(write_stablehlo, "convert", lambda network, out, flags: network / "model")
    assert write(folder.path, "--models", "digits", "--forms", "mprewrite", "--label", "next") == 0
    assert folder.manifest()["digits"] == {**before, "next": before["float32"]}


@pytest.mark.slow
def test_a_model_that_cannot_be_written_does_not_stop_the_next(write, tmp_path, capsys):
    assert write(tmp_path, "--models", "absent", "digits", "--forms", "float32") == 1
    assert list(StablehloFolder(tmp_path).manifest()) == ["digits"]
    assert "could not write absent/float32" in capsys.readouterr().err


@pytest.mark.slow
@needs_jax
def test_forms_are_timed_and_compared_although_one_fails(folder):
    folder.add("digits", "broken", "not StableHLO", [("image", np.zeros(1, np.float32))], ["probabilities"])
    process, results = time_forms(folder)
    rows = results["models"]["digits"]
    assert process.returncode == 1
    assert results["device"]["platform"] == "cpu"
    assert list(rows["broken"]) == ["failure"]
    assert all(rows[label]["ms"] > 0 and rows[label]["finite"] for label in FORMS)
    assert rows["float32"]["error"] == 0
    assert 0 < rows["grappler"]["error"] < 0.01
    assert 0 < rows["mprewrite"]["error"] < 0.01


@pytest.mark.slow
@needs_jax
def test_an_unknown_model_is_refused_before_anything_runs(folder):
    process, results = time_forms(folder, "--models", "digits", "absent")
    assert (process.returncode, results) == (2, None)
    assert "has no absent" in process.stderr


@pytest.mark.slow
@needs_jax
def test_every_form_of_a_training_step_takes_a_step_on_drawn_weights(folder, networks, write):
    save_training_step(networks / "small-step", layers=0, width=64, length=4)
    assert write(folder.path, "--models", "small-step", "--batch", "8") == 0
    assert not any(form["has_real_arguments"] for form in folder.manifest()["small-step"].values())
    process, results = time_forms(folder, "--models", "small-step")
    assert (process.returncode, list(results["models"])) == (0, ["small-step"])
    rows = results["models"]["small-step"]
    assert list(rows) == FORMS[:-1]
    for label in rows:
        loss, steps_taken = rows[label]["first_scalars"][:2]
        assert float(loss) == pytest.approx(float(rows["float32"]["first_scalars"][0]), rel=0.01)
        assert (steps_taken, rows[label]["finite"]) == ("1", True)
        assert float(rows[label]["last_scalars"][0]) < float(loss)


def test_real_bfloat16_arguments_survive_the_folder(tmp_path):
    folder, weights = StablehloFolder(tmp_path), np.array([0.5, -3], tf.bfloat16.as_numpy_dtype)
    folder.add("model", "form", "", [("weights", weights)], [])
    [stored] = folder.arguments("model", "form", folder.manifest()["model"]["form"])
    assert (stored.dtype, stored.tolist()) == (weights.dtype, [0.5, -3])


@pytest.mark.parametrize(
    "real",
    [
        pytest.param(np.random.default_rng(0).lognormal(-3, 4, 500).astype(np.float32), id="variances"),
        pytest.param(np.arange(30_000, dtype=np.int32).reshape(100, 300), id="token ids"),
        pytest.param(np.tril(np.ones((8, 8), bool)), id="mask"),
        pytest.param(np.array(32768, np.float32), id="scalar"),
    ],
)
def test_drawn_values_lie_among_the_real_ones(real):
    drawn = draw(describe("argument", real))
    assert (drawn.shape, drawn.dtype) == (real.shape, real.dtype)
    assert real.min() <= drawn.min() <= drawn.max() <= real.max()


def test_drawn_weights_are_spread_like_the_real_ones():
    real = np.random.default_rng(0).normal(0, 0.02, (400, 400)).astype(np.float16)
    assert draw(describe("kernel", real)).std(dtype=float) == pytest.approx(0.02, rel=0.2)
