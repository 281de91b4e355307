PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA_3_14 := $(abspath $(VENV))/python3.14
PYTHON_3_14 ?= $(shell python3.14 -V >/dev/null 2>&1 && echo python3.14 || echo $(CONDA_3_14)/bin/python)

.PHONY: demo test test-3.14 test-live lint bench

demo: $(VENV)/.core
	$(BIN)/python docs/examples/audit.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

test-3.14: $(filter $(CONDA_3_14)/%,$(PYTHON_3_14))
	$(MAKE) test PYTHON=$(PYTHON_3_14) VENV=$(VENV)/3.14

test-live: $(VENV)/.test
	$(BIN)/pytest -q tests/live/check_live.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(CONDA_3_14)/bin/python:
	micromamba create -y -q -p $(CONDA_3_14) -c conda-forge python=3.14

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install -q -e '.[langchain,postgres,testing]' --group test
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(BIN)/python -m pip install -q --group bench
	touch $@
