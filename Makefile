PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA_3_14 := $(abspath $(VENV))/python3.14
PYTHON_3_14 ?= $(shell python3.14 -V >/dev/null 2>&1 && echo python3.14 || echo $(CONDA_3_14)/bin/python)
SERVERS := $(abspath $(VENV))/servers
POSTGRES := $(shell command -v initdb)$(wildcard /usr/lib/postgresql/*/bin/initdb)
REDIS := $(shell command -v redis-server)
SERVICES := $(if $(POSTGRES),,$(SERVERS)-postgresql/bin/initdb) $(if $(REDIS),,$(SERVERS)-redis/bin/redis-server)

INTEGRATION := tests/providers tests/ecosystem tests/examples tests/testing tests/test_docs.py tests/test_package.py

.PHONY: demo desk test test-storage test-integration test-ctrl-c test-3.14 test-servers test-live lint docs bench

demo: $(VENV)/.core
	$(BIN)/python docs/examples/audit.py $(ARGS)

desk: $(VENV)/.desk
	$(BIN)/python docs/examples/support_desk.py $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(addprefix --ignore=,tests/storage $(INTEGRATION)) $(ARGS)

test-storage: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal tests/storage $(ARGS)

test-integration: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal $(INTEGRATION) $(ARGS)

test-ctrl-c: $(VENV)/.test
	$(BIN)/pytest -q -n auto tests/storage/check_ctrl_c.py $(ARGS)

test-3.14: $(filter $(CONDA_3_14)/%,$(PYTHON_3_14))
	$(MAKE) test test-storage test-integration test-ctrl-c PYTHON=$(PYTHON_3_14) VENV=$(VENV)/3.14

test-servers: $(SERVERS)/.installed $(SERVICES)
	PATH="$$PATH:$(SERVERS)-postgresql/bin:$(SERVERS)-redis/bin" $(SERVERS)/bin/pytest -q tests/servers/check_*.py $(ARGS)

test-live: $(VENV)/.test
	$(BIN)/pytest -q tests/live/check_live.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/zensical build --strict --clean

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(CONDA_3_14)/bin/python:
	micromamba create -y -q -p $(CONDA_3_14) -c conda-forge python=3.14

$(SERVERS)-postgresql/bin/initdb:
	micromamba create -y -q -p $(SERVERS)-postgresql -c conda-forge postgresql

$(SERVERS)-redis/bin/redis-server:
	micromamba create -y -q -p $(SERVERS)-redis -c conda-forge redis-server

# Aegra needs Python 3.12 or later, so the servers have an environment of their own.
$(SERVERS)/.installed: pyproject.toml | $(filter $(CONDA_3_14)/%,$(PYTHON_3_14))
	$(PYTHON_3_14) -m venv $(SERVERS)
	$(SERVERS)/bin/python -m pip install -q -e '.[postgres,testing]' --group servers
	touch $@

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.desk: $(VENV)/.core
	$(BIN)/python -m pip install -q --group desk
	touch $@

$(VENV)/.docs: $(VENV)/.core
	$(BIN)/python -m pip install -q --group docs
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install -q -e '.[langchain,postgres,testing]' --group test
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(BIN)/python -m pip install -q --group bench
	touch $@
