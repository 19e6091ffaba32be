PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench cuda

demo: .venv/plot.installed
	$(BIN)/python examples/terrain.py

test: .venv/test.installed
	$(BIN)/python -m pytest

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.vecchia

cuda: .venv/test.installed
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(BIN)/python -m pytest -k cuda
	$(BIN)/python -m benchmarks.cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
