# TORCH=2.11 picks a torch release, in an environment of its own.
PYTHON ?= python3
TORCH ?=
VENV := .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
CPP := $(shell find wrappers inductor_ext/inductor/adapter examples -name '*.h' -o -name '*.cpp' -o -name '*.c')

.PHONY: demo test test-slow test-sanitized lint bench

demo: $(VENV)/installed
	$(BIN)/python -m benchmarks bert_b1 --modes eager,default,inductor_ext

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -q -m slow

# $(call sanitized,sanitizers,library). The compiler's flags are not in the cache's keys, so the cache is a new one.
# A sanitizer's dlopen ignores the caller's run path, which cuDNN relies on. TSan cannot see OpenMP's barriers.
sanitized = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	printf '\#!/bin/sh\nexec env -u LD_PRELOAD g++ -g1 -fno-sanitize-recover=all %s "$$@"\n' \
		"$(addprefix -fsanitize=,$(1))" >$$cache/g++ && chmod +x $$cache/g++ && \
	TORCHINDUCTOR_CACHE_DIR=$$cache CXX=$$cache/g++ \
	LD_LIBRARY_PATH=$(abspath $(wildcard $(VENV)/lib/python*/site-packages/nvidia/cudnn/lib)) \
	LD_PRELOAD="$$(g++ -print-file-name=$(2)) $$(g++ -print-file-name=libstdc++.so)" \
	OMP_NUM_THREADS=1 PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0 \
	TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 $(BIN)/python -m pytest -q -s \
	tests/test_replay.py tests/test_frames.py

test-sanitized: $(VENV)/installed
	$(call sanitized,address undefined,libasan.so)
	$(call sanitized,thread,libtsan.so)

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
