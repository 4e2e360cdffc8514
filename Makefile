PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test test-all lab lint bytecode

report: $(READY)
	$(BIN)/kernelscope report $(ARGS)

# Two processes share the cores, so a thread that waits must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

test: bytecode
	$(PYTEST) -m "not slow" $(ARGS)

test-all: bytecode
	$(PYTEST) $(ARGS)

# The tests start hundreds of Pythons. Where PYTHONDONTWRITEBYTECODE is set, each would compile the package again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q lib

lab: $(READY)
	$(BIN)/kernelscope lab

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes in first and pinned, or the package's open range would fetch the newest build.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
