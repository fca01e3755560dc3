PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Set TORCH=2.11.0, with another VENV, to test that release in place of the one in constraints.txt.
PIN = $(if $(TORCH),torch==$(TORCH),--constraint constraints.txt)

.PHONY: run setup lint test test-all

run: $(VENV)/.runs
	$(BIN)/hyperlaunch +recipe=tiny launch.device=cpu

setup: $(VENV)/.tests

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Where Python may not write bytecode, each rank would compile the package again.
test: lint
	$(BIN)/python -m compileall -q hyperlaunch
	$(BIN)/pytest -m "not slow and not ranks" --numprocesses 2
	$(BIN)/pytest -m "not slow and ranks"

test-all: lint
	$(BIN)/pytest

$(VENV)/.runs: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIN) --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.runs
	$(BIN)/pip install --quiet $(PIN) --editable '.[dev]'
	touch $@
