# Every target does its own set-up, in .venv/ and build/.
PYTHON ?= python3
VENV := .venv
BIN := $(abspath $(VENV))/bin
BUILD := build
# CI covers the oldest and the newest PyTorch; `make test-full` adds one between them.
OTHER_TORCH_VERSION := 2.13
# CI covers the oldest SYCL runtime, and `make test-full` the newest.
OTHER_SYCL_VERSION := 2026.3.1
OTHER_TORCH := $(BUILD)/torch-$(OTHER_TORCH_VERSION)

export PATH := $(BIN):$(PATH)
export CMAKE_GENERATOR ?= Ninja

# Tests use the AMD tools if `make amd-tools` has installed them.
AMD_TOOLS := $(abspath $(VENV))/amd
ifneq ($(wildcard $(AMD_TOOLS)/installed),)
test test-full: export ROCM_PATH ?= $(AMD_TOOLS)/runtime
test test-full: export HIP_DEVICE_LIB_PATH ?= $(AMD_TOOLS)/device/lib/amdgcn/bitcode
endif

CONFIGURE = $(BIN)/cmake -S . -B $(BUILD) -DCMAKE_BUILD_TYPE=Release
CXX_FILES = $(shell find include src tests examples -name '*.cpp' -o -name '*.hpp' -o -name '*.h')
# .ci/aarch64, .ci/sycl and .ci/sanitizers lint these, having the headers for them.
BUILT_ELSEWHERE := %/neon.cpp %/neon_bf16.cpp %/bfmmla.cpp %/smmla.cpp %/sycl_driver/driver.cpp tests/cpp/fuzz/%

.PHONY: run build test test-full lint format clean configure-tests amd-tools
.NOTPARALLEL:

run: build
	$(BIN)/tilewright bench $(ARGS)

build: $(VENV)/.runtime-packages
	$(CONFIGURE)
	$(BIN)/cmake --build $(BUILD)

test: configure-tests
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest --numprocesses 2 $(PYTEST_SELECTION) $(ARGS)

test-full: PYTEST_SELECTION := -m ""
test-full: export TILEWRIGHT_TEST_SCALE := 10
test-full: test $(OTHER_TORCH)/installed
	$(OTHER_TORCH)/bin/python -m pytest --numprocesses 2 $(ARGS)
	TILEWRIGHT_TEST_SCALE=1 TILEWRIGHT_TEST_DIVISOR=1 .ci/emulated-cpus
	TILEWRIGHT_TEST_SCALE=1 TILEWRIGHT_TEST_DIVISOR=1 .ci/aarch64
	TILEWRIGHT_TEST_SCALE=1 .ci/sycl $(OTHER_SYCL_VERSION)
	TILEWRIGHT_TEST_SCALE=1 TILEWRIGHT_TEST_DIVISOR=1 .ci/sanitizers
	TILEWRIGHT_TEST_SCALE=1 .ci/clang
	.ci/installs

# clang-tidy reads each file by itself, and cannot read GCC's precompiled headers, so it has its own compile database.
lint: $(VENV)/.dev-packages
	scripts/require googletest
	$(BIN)/cmake --log-level=WARNING -S . -B $(BUILD)/lint -DTILEWRIGHT_BUILD_TESTS=ON -DTILEWRIGHT_UNITY_BUILD=OFF \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	printf '%s\n' $(filter-out $(BUILT_ELSEWHERE),$(filter %.cpp,$(CXX_FILES))) | \
	  xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" scripts/tidy -p $(BUILD)/lint

format: $(VENV)/.dev-packages
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf $(BUILD) python/tilewright/*.so

amd-tools: $(AMD_TOOLS)/installed

# This hipRTC predates gfx950, which clang compiles with later device libraries.
$(AMD_TOOLS)/installed: | $(VENV)/.runtime-packages
	scripts/require clang micromamba
	micromamba create --quiet --yes --prefix $(AMD_TOOLS)/runtime --channel conda-forge hip-runtime-amd=6.3.3
	micromamba create --quiet --yes --prefix $(AMD_TOOLS)/device --channel conda-forge --no-deps rocm-device-libs=6.4.3
	touch $@

$(OTHER_TORCH)/installed: pyproject.toml
	$(PYTHON) -m venv $(OTHER_TORCH)
	$(OTHER_TORCH)/bin/pip install --quiet 'torch==$(OTHER_TORCH_VERSION).*' --editable '.[test]'
	touch $@

configure-tests: $(VENV)/.dev-packages
	scripts/require googletest
	$(CONFIGURE) -DTILEWRIGHT_BUILD_TESTS=ON

$(VENV)/.runtime-packages: pyproject.toml
	PYTHON=$(PYTHON) scripts/require compiler venv
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable . 'cmake>=4.4' ninja
	touch $@

$(VENV)/.dev-packages: $(VENV)/.runtime-packages
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
