"""What reaches the API from the command line."""

import pytest

import mprewrite
from mprewrite.cli.main import main


@pytest.fixture
def calls(tmp_path, monkeypatch):
    made = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mprewrite, "rewrite", lambda *given, progress: made.append(given) or mprewrite.Report())
    return made


def test_only_a_dry_run_goes_without_out_dir(calls, capsys):
    assert main(["m.pb", "--dry-run"]) == main(["m.pb", "--no-verify", "out"]) == 0
    assert [call[:2] for call in calls] == [("m.pb", None), ("m.pb", "out")]
    assert main(["m.pb"]) == 2 and "OUT_DIR is required" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--pixel-range", "-1,1"], ["--pixel-range=-1,1"], ["--pixel-range", "-1.0, 1"]])
def test_negative_pixel_range(calls, flags):
    assert main(["m.pb", *flags, "out", "--batch-size", "8", "--samples", "images"]) == 0
    assert (calls[0][2].pixel_range, calls[0][2].batch_size) == ((-1, 1), 8)


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ("inspct m", "Did you mean `mprewrite inspect`?"),
        ("Compare a b --runs 3", "Did you mean `mprewrite compare`?"),
        ("benchmark a b", "Did you mean `mprewrite bench`?"),
        ("help", "Did you mean `mprewrite --help`?"),
        ("convert a b", "To convert, run `mprewrite MODEL OUT_DIR`"),
        ("--verbose inspect m", "must come before any flag"),
        ("compare a b --pixel-range 255", "is not LOW,HIGH"),
    ],
)
def test_mistake_is_named(calls, capsys, arguments, saying):
    assert main(arguments.split()) == 2 and saying in capsys.readouterr().err and not calls


@pytest.mark.parametrize("file", ["convert", "convert.meta"])
def test_model_that_is_named_like_a_command_converts(calls, tmp_path, file):
    (tmp_path / file).touch()
    assert main(["convert", "out"]) == 0 and calls[0][:2] == ("convert", "out")
