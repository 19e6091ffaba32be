PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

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

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
