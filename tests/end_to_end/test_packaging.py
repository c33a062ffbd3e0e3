import os
import shutil
import subprocess
import sys
import zipfile

from support.saved import DIGITS, ROOT

FOLDERS = {"rewrite": "mprewrite", "passes": "mprewrite/passes", "cli": "mprewrite/cli"}


def test_wheel_holds_every_file_and_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{package}/{file.relative_to(source / folder)}"
        for folder, package in FOLDERS.items()
        for file in (source / folder).rglob("*.*")
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(tmp_path / "site")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "-m", "mprewrite", DIGITS, "out", "--onnx"], cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "out" / "model.onnx").stat().st_size > 100_000
