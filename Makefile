BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
VERSION_CHECK := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
# Set PYTHON to choose the interpreter. By default it is the first of these that has PYTHON_VERSION.
CANDIDATES = $(or $(PYTHON),python3 python$(PYTHON_VERSION) "$$(uv python find $(PYTHON_VERSION) 2>/dev/null)")
# The GPU targets install nothing, so that they can run in a machine's own PyTorch environment.
CORE := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)

.PHONY: demo test test-slow test-cluster test-gpu bench bench-gpu lint install venv

install: .venv/installed

# Creates .venv, or replaces one that has another Python version.
venv:
	@$(BIN)/python $(VERSION_CHECK) 2>/dev/null && exit; \
	for python in $(CANDIDATES); do \
	  "$$python" $(VERSION_CHECK) 2>/dev/null && exec "$$python" -m venv --clear .venv; \
	done; \
	echo "Python $(PYTHON_VERSION) was not found: run 'uv python install $(PYTHON_VERSION)', or pass PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
	exit 1

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(MAKE) --no-print-directory venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/unlearn run sweeps/quickstart.yaml

test: install
	$(BIN)/pytest -m 'not slow and not cluster' --numprocesses auto --maxprocesses 8 --dist loadfile

# Two processes only, since many of these tests start a Ray cluster of their own.
test-slow: install
	$(BIN)/pytest -m 'slow and not cluster' --numprocesses 2 --dist loadfile

# MinIO and PostgreSQL are used if they are installed; otherwise moto and SQLite stand in for them.
test-cluster: install
	$(BIN)/pytest -m cluster

# These two need only unlearn_core's libraries, and skip where there is no GPU. See docs/clusters.md.
test-gpu:
	$(CORE) -m pytest tests/gpu --confcutdir tests/gpu -k real_gpu

bench-gpu:
	$(CORE) -m benchmarks.gpu $(ARGS)

# See docs/performance.md. For example: make bench ARGS="pulse-grid --cifar10 data/cifar10"
bench: install
	$(BIN)/python -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
