"""The manual's examples run, and it leaves out no flag or field."""

import re
import shlex
from dataclasses import fields

import pytest

import mprewrite
from mprewrite.cli.main import main
from mprewrite.options import PASS_NAMES
from mprewrite.runtime.worker import Worker
from support.saved import FIXTURES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```(python|console)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setattr(mprewrite.api, "Worker", Worker)  # The shared one has another working directory.
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.chdir(tmp_path)
    for language, example in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(example, {})
        for command in re.findall(r"^\$ mprewrite (.*)", example, re.MULTILINE):
            assert main(shlex.split(command)) == 0, command


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_flag_name_field_and_pass_is_described(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    expected = {
        "cli.md": set(re.findall(r"--[\w-]+", capsys.readouterr().out)) - {"--help"},
        "api.md": mprewrite.__all__,
        "report.md": [item.name for item in fields(mprewrite.Report)],
        "passes.md": PASS_NAMES,
    }
    for name, words in expected.items():
        assert [word for word in words if word not in (ROOT / "docs" / name).read_text()] == []
