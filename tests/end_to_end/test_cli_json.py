"""--json: one strict object on standard output, however the command ends."""

import json
import os

import numpy as np
import pytest

import mprewrite
from mprewrite.cli.main import main
from support.graphs import dense, graph_of, normal


def saved(file, build):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(graph_of(build, x=normal(4, 8)).SerializeToString())
    return file


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path / "in" / "graph.pb", dense)


@pytest.fixture
def answer(capfd):
    def run(*arguments, status=0):
        capfd.readouterr()
        assert main([*map(str, arguments), "--json"]) == status
        run.out, run.err = capfd.readouterr()
        return json.loads(run.out, parse_constant=pytest.fail)

    return run


def test_rewrite_prints_its_report(model, tmp_path, answer):
    written = answer(model, tmp_path / "out", "--no-verify", "--verbose")
    assert answer.out == (tmp_path / "out" / "mprewrite-report.json").read_text() and written["half_matmuls"] == 1
    dry = answer(model, tmp_path / "dry", "--no-verify", "--dry-run", "--quiet", "--dump-after", "insert-casts")
    assert dry == written | {"bytes_after": 0} and "= Cast(" in answer.err
    assert answer(model, tmp_path / "gated", "--no-verify", "--require", "probed", status=3) == dry
    assert "--require probed is not met" in answer.err


def test_inspect_compare_and_bench(model, tmp_path, answer):
    assert answer("inspect", model)["signatures"][0]["inputs"] == [{"name": "x", "dtype": "float32", "shape": [-1, 8]}]
    scaled = answer("compare", model, saved(tmp_path / "scaled.pb", lambda x: dense(x) * 1.001))
    assert scaled["passed"] is True and scaled["outputs"][0]["error"] == pytest.approx(0.001, rel=0.01)
    ruined = answer("compare", model, saved(tmp_path / "ruined.pb", lambda x: dense(x) * np.nan), status=3)
    assert ruined["passed"] is False and ruined["outputs"][0]["error"] is None
    timing = answer("bench", model, model, "--runs", "5")
    assert timing["speedup"] == np.median(timing["seconds"][0]) / np.median(timing["seconds"][1])


@pytest.mark.parametrize("arguments", ["absent.pb out", "a.pb b --unheard-of", "inspect", "inspct m"])
def test_refusal_is_an_object_too(answer, arguments):
    result = answer(*arguments.split(), status=2)
    assert result["exit_code"] == 2 and answer.err == f"mprewrite: {result['error']}\n"


def test_what_a_library_prints_stays_out(answer, monkeypatch):
    def noisy(model):
        print("from Python")
        os.write(1, b"from C++")
        raise KeyError

    monkeypatch.setattr(mprewrite, "inspect", noisy)
    assert answer("inspect", "model", status=1)["exit_code"] == 1
