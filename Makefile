# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TPU_VENV ?= .venv-tpu
# pip leaves the bytecode to the first import, which must then be allowed to keep it.
unexport PYTHONDONTWRITEBYTECODE
DEMO_MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_CHECKPOINT = build/smollm2-135m

.PHONY: demo test test-slow lint test-parity test-tpu-compile test-package test-exhaustive bench tpu-table
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-test
	$(VENV)/bin/jaxllm convert $(DEMO_MODEL) $(DEMO_CHECKPOINT) --overwrite
	$(VENV)/bin/jaxllm generate $(DEMO_CHECKPOINT) "What is the capital of France?" --chat

# Tiny products gain nothing from threads, which would spin in the way of the other tests.
test test-slow: export OPENBLAS_NUM_THREADS = 1

test: $(VENV)/.has-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.has-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "slow and not exhaustive"

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-parity: $(VENV)/.has-test $(VENV)/.has-parity
	$(VENV)/bin/pytest -q -m "peer and not exhaustive"

# libtpu asks a cloud metadata server unless told not to. So it has an environment of its own, these
# variables and, where the system allows it, no network.
NO_NETWORK = $(shell unshare -n true 2>/dev/null && echo unshare -n)
TPU_PYTHON = TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu TPU_WORKER_HOSTNAMES=localhost TPU_ACCELERATOR_TYPE=v6e-8 \
	$(NO_NETWORK) $(TPU_VENV)/bin/python

test-tpu-compile: $(TPU_VENV)/.has-tpu
	$(TPU_PYTHON) -m pytest -q -m "tpu_compile and not exhaustive" tests/tpu

test-exhaustive: $(VENV)/.has-test $(VENV)/.has-parity $(TPU_VENV)/.has-tpu
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "exhaustive and not tpu_compile"
	$(TPU_PYTHON) -m pytest -q -m exhaustive tests/tpu

tpu-table: $(TPU_VENV)/.has-tpu
	$(TPU_PYTHON) experiments/tpu_table.py

test-package: $(VENV)/.has-test
	$(VENV)/bin/pytest -q -m package

bench: $(VENV)/.has-peers
	$(VENV)/bin/python experiments/compare_peers.py

$(VENV)/bin/python $(TPU_VENV)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q --no-compile -e ".[$*]"
	touch $@

$(TPU_VENV)/.has-tpu: pyproject.toml | $(TPU_VENV)/bin/python
	$(TPU_VENV)/bin/python -m pip install -q --no-compile -e ".[tpu]" pytest
	touch $@
