PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: demo test test-fast test-all setup lint bench

demo: setup
	$(BIN)/m2a demo

# Each worker gets one thread: PyTorch's threads spin while they wait, and would starve the other workers.
# Files keep their order, or the slow ones with few tests would all come last.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(SELECT)

test-fast: SELECT = tests/wrapper tests/training tests/data tests/runs tests/kernels/attention --ignore=tests/data/test_limits.py \
	$(patsubst %,tests/kernels/test_%.py,cpu hazards head_loss layer tables validation) \
	$(patsubst %,tests/rows/test_%.py,optimizer row_gradients row_mode) \
	$(patsubst %,tests/speed/test_%.py,loss packed_calls projections unpacked_calls) \
	$(patsubst %,--ignore=tests/wrapper/test_%.py,compile scope architectures serving stock_checkpoints trainers)
test-fast: test

test-all: SELECT = -m ''
test-all: test

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/pytest -q benchmarks --record
	$(BIN)/python benchmarks/report.py

setup: .venv/installed

# PyTorch goes in first, and the build runs without isolation, so that its gigabytes are installed only once.
.venv/installed: $(BUILT_FROM)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install "setuptools>=77" ninja numpy "torch>=2.11"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --no-build-isolation --editable ".[dev]"
	touch $@
