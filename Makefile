# Every target installs what it lacks, into .venv and build/. See docs/building.md.

PRESET ?= dev
PYTHON ?= python3
JOBS ?= $(shell nproc)

BIN := $(CURDIR)/.venv/bin
BUILD := build/$(PRESET)
ENVIRONMENT := .venv/installed
PACKAGES := .ci/install-packages
# An isolated build would install torch a second time.
EDITABLE := --no-build-isolation --editable . -C wheel.cmake=false -C editable.mode=inplace
SOURCE_FOLDERS := runtime ops capture integration tests
CXX_FILES = $(shell find $(SOURCE_FOLDERS) -regex '.*\.\(h\|cpp\|cuh\|cu\)')

export PATH := $(BIN):$(PATH)
# uv compiles no bytecode, and without it each import of torch or an engine is several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-engines soak readings lint lint-quick tidy format gpu-bundle gpu-rehearsal clean configure module
.DEFAULT_GOAL := module
.NOTPARALLEL:

demo: module
	$(BIN)/moegraph demo $(ARGS)

test: module
	$(BIN)/cmake --build --preset $(PRESET) --parallel $(JOBS)
	$(BIN)/ctest --preset $(PRESET) --parallel $(JOBS)
	$(BIN)/pytest

# Each engine pins a torch of its own, and the one module serves them all.
ENGINES ?= vllm sglang

test-engines: module $(ENGINES:%=build/engines/%/installed)
	status=0; for engine in $(ENGINES); do \
	  build/engines/$$engine/bin/pytest tests/engines/test_$$engine $(ARGS) || status=1; \
	done; exit $$status

build/engines/%/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --python $(@D) --group engine-$*
	$(BIN)/uv pip install --python $(@D) $(EDITABLE)
	@touch $@

soak: configure
	$(BIN)/cmake --build --preset $(PRESET) --parallel $(JOBS) --target moegraph_soak
	MOEGRAPH_SOAK_MINUTES=$(MINUTES) MOEGRAPH_SOAK_SEED=$(SEED) $(BUILD)/tests/moegraph_soak

readings: configure
	$(BIN)/python tests/emulator/read_kernels.py $(ARGS)
	$(BIN)/cmake --build --preset $(PRESET) --parallel $(JOBS) --target moegraph_tests_emulated
	$(BUILD)/tests/moegraph_tests_emulated --gtest_filter='Counts.*' --gtest_brief=1

lint: lint-quick tidy

lint-quick: $(ENVIRONMENT)
	@$(PACKAGES) clang-format-19
	@clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

tidy: configure
	@$(PACKAGES) clang-tidy-19
	$(BIN)/python .ci/tidy.py --jobs $(JOBS) $(BUILD) $(FILES)

format: $(ENVIRONMENT)
	@$(PACKAGES) clang-format-19
	@clang-format-19 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build gpu-bundle integration/python/moegraph/_native*.so

# The editable install only points at the sources, so the module is put beside them.
module: configure
	$(BIN)/cmake --build --preset $(PRESET) --parallel $(JOBS) --target moegraph_native
	$(BIN)/cmake --install $(BUILD) --component python --prefix integration/python

HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')
NATIVE_KERNELS = $(if $(and $(filter dev,$(PRESET)),$(HAS_GPU)),-DCMAKE_CUDA_ARCHITECTURES=native)

configure: $(ENVIRONMENT)
	@$(PACKAGES) libraries
	$(BIN)/cmake --preset $(PRESET) $(NATIVE_KERNELS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("PYTHON must be 3.11 or later")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || $(PACKAGES) python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(ENVIRONMENT): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --group dev
	$(BIN)/uv pip install --python $(BIN)/python $(EDITABLE)
	@touch $@

# The GPU machine's Python: pyenv's 3.12, else any that uv finds or downloads.
BUNDLE_PYTHON ?= $(or $(shell pyenv prefix 3.12 2>/dev/null),3.12)
BUNDLE_VENV := $(CURDIR)/build/bundle-venv

$(BUNDLE_VENV)/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(BUNDLE_PYTHON) $(BUNDLE_VENV)
	$(BIN)/uv pip install --python $(BUNDLE_VENV) --group dev pip
	@touch $@

gpu-bundle gpu-rehearsal: export PATH := $(BUNDLE_VENV)/bin:$(PATH)

gpu-bundle: $(BUNDLE_VENV)/installed
	@$(PACKAGES) libraries
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) tests/gpu/pack.sh build/bundle gpu-bundle

gpu-rehearsal: gpu-bundle
	gpu-bundle/run.sh --rehearse
