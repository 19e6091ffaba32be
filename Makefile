# The interpreter that .python-version names, or else the default one. pyenv would refuse to start the
# default one here while it lacks that version, so it is asked from outside the checkout.
WHERE := -c "import sys; print(sys.executable)"
ifndef PYTHON
PYTHON := $(shell python$(shell cat .python-version 2>/dev/null || echo 3) $(WHERE) 2>/dev/null || (cd / && python3 $(WHERE)))
endif
VERSION := $(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
BIN := .venv/bin

.PHONY: demo test lint bench cuda

demo: .venv/plot.installed
	$(BIN)/python examples/terrain.py

# Most tests are too small for threads, so processes use the cores better.
test: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.vecchia

# A copy that pins no interpreter runs in the GPU host's own environment, and installs nothing.
IS_PINNED := $(wildcard .python-version)
ON_GPU := $(if $(IS_PINNED),$(BIN)/python,$(PYTHON))

cuda: $(if $(IS_PINNED),.venv/test.installed)
	$(ON_GPU) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(ON_GPU) -m pytest -k "cuda or triton"
	$(ON_GPU) -m benchmarks.cuda

# An environment of another interpreter lacks this file, and so is built again.
.venv/$(VERSION):
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/%.installed: pyproject.toml constraints.txt .venv/$(VERSION)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
