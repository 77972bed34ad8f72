# TORCH=2.11 picks a torch release, in an environment of its own.
PYTHON ?= python3
TORCH ?=
VENV := .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
CPP := $(shell find wrappers inductor_ext/inductor/adapter examples -name '*.h' -o -name '*.cpp' -o -name '*.c')

.PHONY: demo test test-slow lint bench

demo: $(VENV)/installed
	$(BIN)/python -m benchmarks bert_b1 --modes eager,default,inductor_ext

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e '.[test,lint]' $(if $(TORCH),'torch==$(TORCH).*')
	touch $@
