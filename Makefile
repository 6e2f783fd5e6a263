# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TPU_VENV ?= .venv-tpu
GPU_VENV ?= .venv-gpu
FLOORS_VENV = .venv-floors
UV_VENV = .venv-uv
# pip leaves the bytecode to the first import, which must then be allowed to keep it.
unexport PYTHONDONTWRITEBYTECODE

# pip installs the exact versions that CI has tested. `make CONSTRAINTS= ...` takes the newest instead.
VENV_PYTHON = $(firstword $(wildcard $(VENV)/bin/python) $(PYTHON))
PYTHON_VERSION := $(shell $(VENV_PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
CONSTRAINTS = $(wildcard .ci/constraints/python$(PYTHON_VERSION).txt)
# Unlike `pip -c`, these reach the build back end too. An old pip reads the first for it, and a new one the second.
PINNED = $(if $(CONSTRAINTS),PIP_CONSTRAINT=$(CONSTRAINTS) PIP_BUILD_CONSTRAINT=$(CONSTRAINTS))
# `make INSTALLER=uv ...` installs the same versions in a tenth of the time. uv reads none of pip's settings.
INSTALLER = pip
INSTALL_pip = $(PINNED) $(@D)/bin/python -m pip install -q --no-compile
INSTALL_uv = $(UV_VENV)/bin/uv pip install -q --python $(@D)/bin/python $(addprefix --find-links ,$(PIP_FIND_LINKS)) \
	$(foreach file,$(CONSTRAINTS),--constraints $(file) --build-constraints $(file))
INSTALL = $(INSTALL_$(INSTALLER))
INSTALL_TOOL = $(if $(filter uv,$(INSTALLER)),$(UV_VENV)/bin/uv)

DEMO_MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_CHECKPOINT = build/smollm2-135m

.PHONY: demo test test-slow lint test-parity test-package test-exhaustive test-asan test-floors bench
.PHONY: test-gpu-compile gpu-table test-tpu-compile tpu-table upgrade
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-test
	$(VENV)/bin/jaxllm convert $(DEMO_MODEL) $(DEMO_CHECKPOINT) --overwrite
	$(VENV)/bin/jaxllm generate $(DEMO_CHECKPOINT) "What is the capital of France?" --chat

# Tiny products gain nothing from threads, which would spin in the way of the other tests.
test test-slow test-parity test-exhaustive test-asan test-floors test-gpu-compile: export OPENBLAS_NUM_THREADS = 1
test-parity test-exhaustive: export OMP_NUM_THREADS = 1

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

test-exhaustive: $(VENV)/.has-test $(VENV)/.has-parity
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m exhaustive

test-asan: $(VENV)/.has-test
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m asan

# This needs no card, but PYTHON must be 3.12 or later.
test-gpu-compile: $(GPU_VENV)/.has-gpu
	JAX_PLATFORMS=cpu $(GPU_VENV)/bin/pytest -q -n 2 --dist worksteal -m gpu_compile tests/gpu

gpu-table: $(GPU_VENV)/.has-gpu
	JAX_PLATFORMS=cpu PYTHONPATH=. $(GPU_VENV)/bin/python experiments/benchmarks/gpu_table.py

# libtpu asks a cloud metadata server unless told not to. So it has an environment of its own, these
# variables and, where the system allows it, no network.
NO_NETWORK = $(shell unshare -n true 2>/dev/null && echo unshare -n)
TPU_PYTHON = TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu TPU_WORKER_HOSTNAMES=localhost TPU_ACCELERATOR_TYPE=v6e-8 \
	$(NO_NETWORK) $(TPU_VENV)/bin/python

test-tpu-compile: $(TPU_VENV)/.has-tpu
	$(TPU_PYTHON) -m pytest -q -m tpu_compile tests/tpu

tpu-table: $(TPU_VENV)/.has-tpu
	$(TPU_PYTHON) experiments/benchmarks/tpu_table.py

test-package: $(VENV)/.has-test
	$(PINNED) $(VENV)/bin/pytest -q -m package

bench: $(VENV)/.has-peers
	$(VENV)/bin/python experiments/benchmarks/compare_peers.py

# Tests the oldest version of each dependency that pyproject.toml allows.
test-floors: $(UV_VENV)/bin/uv
	$< venv -q --clear --python $(PYTHON) $(FLOORS_VENV)
	$< pip install -q --python $(FLOORS_VENV) --resolution lowest-direct -e ".[test]"
	$(FLOORS_VENV)/bin/pytest -q -n 2 --dist worksteal

# Pins the newest versions that pyproject.toml allows, and runs CI with them. transformers holds some packages back,
# so only Python 3.11 has the peers. Python 3.12 has what a plain `pip install .` takes.
RESOLVE = $(UV_VENV)/bin/uv pip compile -q --upgrade --no-header --no-annotate pyproject.toml --group build
upgrade: $(UV_VENV)/bin/uv
	$(RESOLVE) --python-version 3.11 -o .ci/constraints/python3.11.txt --extra test --extra lint \
		--extra parity --extra peers
	$(RESOLVE) --python-version 3.12 -o .ci/constraints/python3.12.txt --extra test --extra lint
	$(RESOLVE) --python-version 3.12 -o .ci/constraints/gpu.txt .ci/gpu-compile.in
	.ci/run

$(VENV)/.has-parity $(VENV)/.has-peers: CONSTRAINTS := $(filter-out %3.12.txt,$(CONSTRAINTS))

$(UV_VENV)/bin/uv: | $(UV_VENV)/bin/python
	$(UV_VENV)/bin/python -m pip install -q uv

$(VENV)/bin/python $(GPU_VENV)/bin/python $(TPU_VENV)/bin/python $(UV_VENV)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/python $(INSTALL_TOOL)
	$(if $(CONSTRAINTS),,@echo "No versions are pinned for .[$*] on Python $(PYTHON_VERSION), so the newest are taken.")
	$(INSTALL) -e ".[$*]"
	touch $@

$(GPU_VENV)/.has-gpu: CONSTRAINTS = .ci/constraints/gpu.txt
$(GPU_VENV)/.has-gpu: pyproject.toml .ci/gpu-compile.in .ci/constraints/gpu.txt | $(GPU_VENV)/bin/python $(INSTALL_TOOL)
	$(INSTALL) -e . -r .ci/gpu-compile.in
	touch $@

$(TPU_VENV)/.has-tpu: pyproject.toml $(CONSTRAINTS) | $(TPU_VENV)/bin/python $(INSTALL_TOOL)
	$(INSTALL) -e ".[tpu]" pytest
	touch $@
