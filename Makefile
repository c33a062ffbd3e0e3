PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# JAX has an environment of its own: TensorFlow imports it if it can, and would start more slowly.
JAX_VENV := $(VENV)/jax
# Only pip's errors show. Setuptools warns of every strict editable install, to say that build/ must stay.
QUIETLY := --quiet --quiet --disable-pip-version-check
PIP := $(BIN)/python -W 'ignore:Editable installation' -m pip install $(QUIETLY)
# A strict editable install links each file, so adding or removing one, which touches its folder, needs a reinstall.
SOURCE_FOLDERS := $(shell find rewrite passes cli -type d -not -name __pycache__)

.PHONY: demo test test-slow lint install benchmark speed stablehlo

demo: install
	$(BIN)/mprewrite fixtures/digits/model out/digits --samples fixtures/digits/samples.npz --overwrite

test: install
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-slow: install $(JAX_VENV)/installed
	$(BIN)/pytest -q -n 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: speed
	$(BIN)/python benchmarks/converters.py out/benchmark
	$(BIN)/python benchmarks/scaling.py out/scaling
	$(BIN)/python benchmarks/streaming.py out/streaming
	$(BIN)/python benchmarks/training.py out/training
	$(BIN)/python benchmarks/training_race.py

speed: install $(VENV)/benchmark-tools
	$(BIN)/python benchmarks/speed.py out/benchmark

stablehlo: install $(VENV)/benchmark-tools
	$(BIN)/python benchmarks/write_stablehlo.py out/stablehlo

install: $(VENV)/installed

$(VENV)/benchmark-tools: constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt matplotlib scikit-learn onnxconverter-common uv
	$(PIP) -c constraints.txt --no-deps openvino  # Without the package that sends its telemetry.
	touch $@

$(JAX_VENV)/installed: constraints.txt | $(BIN)/python
	$(BIN)/python -m venv --without-pip $(JAX_VENV)
	$(BIN)/python -m pip --python $(JAX_VENV) install $(QUIETLY) -c constraints.txt jax
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt $(SOURCE_FOLDERS) | $(BIN)/python
	$(PIP) -c constraints.txt --config-settings editable_mode=strict -e '.[dev]'
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("mprewrite needs Python 3.11 or newer" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
