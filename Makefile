PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test test-all lab lint

report: $(READY)
	$(BIN)/kernelscope report $(ARGS)

# Two processes share the cores, so a thread that waits must not spin.
test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lab: $(READY)
	$(BIN)/kernelscope lab notebooks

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
