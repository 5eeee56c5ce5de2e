PYTHON ?= python3
VENV ?= .venv
# A requirement to install first, such as torch==2.13.0; by default pip picks the newest torch.
TORCH ?=
BIN := $(VENV)/bin

.PHONY: run test lint setup

run: setup
	$(BIN)/fuzzkern run --target glr_bwd --minutes 1

test: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
