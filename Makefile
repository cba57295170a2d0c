PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Bytecode is made on first use, and kept: most of what is installed is never imported.
export PYTHONDONTWRITEBYTECODE =

.PHONY: demo test lint benchmarks

demo: $(VENV)/has-all
	$(BIN)/streambss demo

# One BLAS thread a worker: the tests already use every core. With worksteal the workers start far
# apart, so they do not compile the same kernels at once.
test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(TESTS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.speed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
