PYTHON ?= python3
BIN := .venv/bin
OLDEST := $(CURDIR)/.tools/oldest
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: setup setup-examples setup-oldest sweep test test-slow test-oldest lint bench

setup: .venv/ready

# torch comes first and by its exact version, so that a CPU build is taken wherever pip is offered one.
.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) --editable '.[dev]'
	touch $@

# The pretrained model of examples/lora. Its tests run without a network.
setup-examples: setup
	$(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 model.safetensors config.json \
		tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt

# The oldest Ray, torch and OmegaConf that pyproject.toml admits, beside Hydra, under another Python.
# This one quotes f-strings unlike 3.11, which changes the digest of a family's code.
setup-oldest: $(OLDEST)/ready

$(OLDEST)/ready: pyproject.toml constraints.txt
	micromamba create --yes --quiet --prefix $(OLDEST) --override-channels --channel conda-forge python=3.12.1 pytorch-cpu=2.6 pip
	grep -Ev '^(ray|torch|omegaconf|numpy)==' constraints.txt >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --constraint $(OLDEST)/constraints.txt \
		--editable '.[all]' ray==2.57.0 'omegaconf==2.3.*' hydra-core hypothesis pytest pytest-xdist
	touch $@

sweep: setup
	$(BIN)/python -m raytrain.tune search_spaces/diffusion.py

test: setup
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-slow: setup
	$(BIN)/pytest -q -n 2 -m 'slow and not ray'
	$(BIN)/pytest -q -m 'slow and ray'

test-oldest: setup-oldest
	$(OLDEST)/bin/pytest -q -n 2 -m 'not slow' tests/test_on_ray.py tests/cluster/test_ray_compat.py \
		tests/config tests/formats tests/search tests/training
	$(OLDEST)/bin/pytest -q tests/scripts -k hydra
	$(OLDEST)/bin/pytest -q tests/cluster/test_nodes.py -k 'across_nodes or losing_a_worker'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks
