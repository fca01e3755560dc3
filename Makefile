PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Set TORCH=2.11.0, with another VENV, to test that release in place of the one in constraints.txt.
PIN = $(if $(TORCH),torch==$(TORCH),--constraint constraints.txt)
# The rehearsal needs a build of torch for CUDA 13.
CUDA_TORCH ?= 2.14.1
CUDA_VENV = .venv-cuda-$(CUDA_TORCH)
WHEELS = .wheels
REPORT ?= gpu-check.md
WORKERS ?= 2
# The tests of a file stay together, since they share runs. tests/conftest.py chooses the order of the files.
PARALLEL_PYTEST = $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: run setup lint bytecode test test-only test-quick test-slow test-all test-floors gpu-rehearsal stand-in gpu-check gpu-check-wheels

run: $(VENV)/.runs
	$(BIN)/hyperlaunch +recipe=tiny launch.device=cpu

setup: $(VENV)/.tests

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mypy uses one core, so the tests run beside it.
test: setup
	$(MAKE) --no-print-directory --jobs 2 lint test-only

test-only: bytecode
	$(PARALLEL_PYTEST) -m "not slow and not rehearsal"

# The short tests that start no ranks.
test-quick: bytecode
	$(PARALLEL_PYTEST) -m "not slow and not rehearsal and not ranks and not long"

# One part of the slow tests. PART is any number: tests/conftest.py takes it modulo the number of parts.
test-slow: bytecode
	@test -n "$(PART)" || { echo "Give a part: make test-slow PART=0" >&2; exit 2; }
	$(PARALLEL_PYTEST) -m "slow and not rehearsal" --slow-part $(PART)

test-all: lint bytecode
	$(BIN)/pytest -m "not rehearsal"

# The tests that lean on transformers and jinja2, on the oldest releases that pyproject.toml accepts.
FLOORS = $(shell sed -nE 's/.*"(transformers|jinja2)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
test-floors:
	$(MAKE) --no-print-directory setup VENV=.venv-floors PIN='$(PIN) $(FLOORS)'
	.venv-floors/bin/pytest -m "not rehearsal" tests/data tests/models tests/experts/test_families.py \
		tests/train/test_families.py tests/train/test_*adapters.py tests/train/test_*export.py \
		tests/pictures/test_data.py

# Where Python may not write bytecode, each rank would compile the package again.
bytecode: setup
	$(BIN)/python -m compileall -q hyperlaunch

# QUICK=1 runs the part that CI runs.
gpu-rehearsal: $(CUDA_VENV)/.rehearses
	$(CUDA_VENV)/bin/python -m compileall -q hyperlaunch
	$(CUDA_VENV)/bin/pytest tests/gpu -rP $(if $(QUICK),-m quick)

# Runs the shell command RUN on the stand-in GPU. CARD=t4 picks a card.
# The command travels in a variable, so that make leaves its quotes and its dollar signs alone.
unexport RUN
stand-in: export STAND_IN_COMMAND := $(value RUN)
stand-in: $(CUDA_VENV)/.rehearses
	@test -n "$$STAND_IN_COMMAND" || { echo "Give a command: make stand-in RUN='hyperlaunch doctor'" >&2; exit 2; }
	@PATH="$(abspath $(CUDA_VENV))/bin:$$PATH" python -m tests.gpu.stand_in $(if $(CARD),--card "$(CARD)") \
		$(if $(filter-out 0,$(VALUES)),--values) bash -c "$$STAND_IN_COMMAND"

# This one uses the Python and the torch that the GPU's machine has. PARTS=1 runs one part.
gpu-check:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade \
		--target $(WHEELS)/site $(WHEELS)/*.whl)
	PYTHONPATH="$(CURDIR)/$(WHEELS)/site$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m tests.gpu.check $(OPTIONS) --report "$(REPORT)" $(if $(PARTS),--parts $(PARTS))

# Run this where there is a network, for a GPU's machine that has neither that nor Hydra.
gpu-check-wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) \
		'hydra-core>=1.3,<1.4' 'omegaconf>=2.3,<2.4' 'antlr4-python3-runtime==4.9.*'

$(CUDA_VENV)/.rehearses: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet torch==$(CUDA_TORCH) --editable '.[rehearsal]'
	touch $@

$(VENV)/.runs: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIN) --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.runs
	$(BIN)/pip install --quiet $(PIN) --editable '.[dev]'
	touch $@
