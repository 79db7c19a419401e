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

.PHONY: demo test test-all test-oldest test-aarch64 test-engines operator-walk soak readings lint lint-quick tidy format
.PHONY: gpu-bundle gpu-rehearsal clean configure module
.DEFAULT_GOAL := module
.NOTPARALLEL:

demo: module
	$(BIN)/moegraph demo $(ARGS)

HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')
# CMake has found out whether it can be built. CI must fail rather than go without it.
HAS_STANDIN = $(or $(filter ci all,$(PRESET)),$(shell grep -s '^MOEGRAPH_STANDIN:.*=ON' $(BUILD)/CMakeCache.txt))
USES_STANDIN = $(if $(HAS_GPU),,$(HAS_STANDIN))
STANDIN := PRESET=$(PRESET) JOBS=$(JOBS) MOEGRAPH_REQUIRE_GPU=1 tests/standin/run
STANDIN_NEEDS := They need a GPU, or for its stand-in a build in which nvcc and torch are both for CUDA 13.
OLDEST := PYTHONPATH=$(CURDIR)/build/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=xdist.plugin
TESTS := tests/integration

# What `make test` runs, and `make test-all` widens. The second device repeats the tests in which a
# stream, a pool or the choice of a kernel depends on the device.
MARKS := not exhaustive
TIDY_BATCH := 8
SECOND_DEVICE_TESTS := $(TESTS)/ops $(wildcard $(TESTS)/capture/test_graphed_cuda*.py) \
  $(TESTS)/capture/test_graphed.py $(addprefix $(TESTS)/transformers/test_,transformers_models.py monitor.py)
# One thread a worker, or the workers' threads would spin on each other's cores.
PYTEST = env OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal -m '$(MARKS)'

# $(call pytest,ENVIRONMENT,FILES) runs the tests on the CPU, and on a GPU or the stand-in for one.
define pytest
	$(1) $(PYTEST) $(2) $(if $(USES_STANDIN),-k 'not cuda')
	$(if $(USES_STANDIN),$(1) $(STANDIN) $(PYTEST) $(2) -k cuda)
endef

test: module build/oldest/installed
	$(BIN)/cmake --build --preset $(PRESET) --parallel $(JOBS)
	$(BIN)/ctest --preset $(PRESET) --parallel $(JOBS)
	$(if $(USES_STANDIN),$(STANDIN) $(PYTEST) tests/standin)
	$(call pytest)
	$(if $(USES_STANDIN),STANDIN_GPUS='90 80' $(STANDIN) $(PYTEST) $(SECOND_DEVICE_TESTS) -k cuda)
	$(OLDEST) $(PYTEST) $(TESTS)/transformers/test_checkpoints.py -k 'not cuda'
	$(if $(HAS_GPU)$(HAS_STANDIN),,@echo 'The cuda tests were skipped. $(STANDIN_NEEDS)')

test-all:
	$(MAKE) PRESET=all MARKS= TIDY_BATCH=1 SECOND_DEVICE_TESTS= lint test test-oldest test-aarch64

test-oldest: module build/oldest/installed
	$(call pytest,$(OLDEST),--ignore-glob '*/test_serve*' $(TESTS)/transformers $(TESTS)/tools/test_demo.py)

test-aarch64: $(ENVIRONMENT)
	@$(PACKAGES) libraries
	@$(PACKAGES) aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
	@$(PACKAGES) qemu-aarch64 qemu-user
	$(BIN)/cmake --preset aarch64
	$(BIN)/cmake --build --preset aarch64 --parallel $(JOBS)
	$(BIN)/ctest --preset aarch64 --parallel $(JOBS)

# It shadows the transformers in .venv, and shares that torch.
build/oldest/installed: pyproject.toml | $(ENVIRONMENT)
	rm -rf $(@D)
	echo torch | $(BIN)/uv pip install --python $(BIN)/python --target $(@D) --excludes - --group oldest
	@touch $@

operator-walk: module
	$(if $(USES_STANDIN),$(STANDIN)) $(BIN)/python $(TESTS)/capture/operator_walk.py $(ARGS)

# Each engine pins a torch of its own, and the one module serves them all.
ENGINES ?= vllm sglang

test-engines: module $(ENGINES:%=build/engines/%/installed)
	status=0; for engine in $(ENGINES); do \
	  build/engines/$$engine/bin/pytest tests/engines/test_$$engine $(ARGS) || status=1; \
	done; exit $$status

build/engines/%/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --python $(@D) --group engine-$*
	$(if $(filter sglang,$*),$(BIN)/uv pip install --python $(@D) --no-deps --group engine-$*-wheel)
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
	$(BIN)/python .ci/tidy.py --jobs $(JOBS) --batch $(TIDY_BATCH) $(BUILD) $(FILES)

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
	STANDIN_BUILD=build/bundle $(STANDIN) gpu-bundle/run.sh --rehearse
	STANDIN_BUILD=build/bundle $(STANDIN) gpu-bundle/run.sh --rehearse --bench --strict
	STANDIN_BUILD=build/bundle $(STANDIN) gpu-bundle/run.sh --rehearse --bench --sweep
