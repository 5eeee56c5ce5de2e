PYTHON ?= python3
VENV ?= .venv
# A requirement to install first, such as torch==2.13.0; by default pip picks the newest torch.
TORCH ?=
BIN := $(VENV)/bin

GLR_TARGETS := $(addprefix --target ,glr_bwd glr_portable $(basename $(notdir $(wildcard harnesses/glr_native*.py))))

.PHONY: run test lint glr-gpu setup

run: setup
	$(BIN)/fuzzkern run --target glr_bwd --minutes 1

test: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Verifies, fuzzes and times the native GLR kernels, on Hopper or Blackwell.
glr-gpu: setup
	$(BIN)/pip install --quiet --editable '.[fla-core]'
	$(BIN)/python -m benchmarks.glr_accuracy --path native
	$(BIN)/python -m benchmarks.glr_training --path native
	$(BIN)/fuzzkern verify --device cuda $(GLR_TARGETS)
	$(BIN)/fuzzkern run --device cuda --minutes 10 $(GLR_TARGETS)
	$(BIN)/python -m benchmarks.glr_speed

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
