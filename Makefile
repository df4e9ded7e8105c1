PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: setup sweep test test-slow lint bench

setup: .venv/ready

# torch comes first and by its exact version, so that a CPU build is taken wherever pip is offered one.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) --editable '.[dev]'
	touch $@

sweep: setup
	$(BIN)/python -m raytrain.tune search_spaces/diffusion.py

test: setup
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-slow: setup
	$(BIN)/pytest -q -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks
