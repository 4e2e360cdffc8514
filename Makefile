PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: report test lab lint

report: $(READY)
	$(BIN)/kernelscope report $(ARGS)

test: $(READY)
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
