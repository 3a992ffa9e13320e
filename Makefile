# Every target sets up what it needs: a virtual environment, and on Debian any missing system package.
#
#   make demo            a shared-prefix decode on the best device
#   make example         one attention layer of SmolLM2, reproduced (downloads the model)
#   make wheel           an sdist, and from it a manylinux wheel, into dist
#   make test            ctest and pytest, from one build
#   make test-models     every causal LM and image-text-to-text model of transformers, shrunk, against cascadekv.hf
#   make test-vllm       cascadekv.vllm through real vLLM on the CPU, in a virtual environment of its own (x86-64)
#   make test-package    the wheel in a clean environment, and the C++ example against `cmake --install`
#   make test-sanitizers the C++ tests under AddressSanitizer with UBSan, and under ThreadSanitizer
#   make test-mutations  plants faults in a copy of the source, and expects the tests to catch each
#   make lint            ruff, clang-format, mypy, clang-tidy, the API reference, and with micromamba actionlint
#   make docs            rewrites _core.pyi from the bindings, and docs/reference.md from the docstrings
#   make format          rewrites the sources in the project's style
#   make bench           the benchmarks, into build/benchmarks
#   make clean           removes the builds and the virtual environment
#
# tests/platforms/targets.mk adds the tests on other drivers, processors and toolchains.
# CASCADEKV_CUDA and CASCADEKV_VULKAN are AUTO, ON or OFF. CASCADEKV_FETCH_CUDA=1 takes nvcc from PyPI.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
export CASCADEKV_CUDA ?= AUTO
export CASCADEKV_VULKAN ?= AUTO
# Without a card nothing runs, so one architecture will do.
export CASCADEKV_CUDA_ARCHITECTURES ?= $(if $(shell command -v nvidia-smi),native,90)
PYTEST_ARGS ?= --numprocesses $(JOBS) --maxprocesses 8
BENCH_ARGS ?=
VLLM_RELEASE ?= 0.36.0

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE_SOURCES = $(shell find cpp examples tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
export CCACHE_BASEDIR ?= $(CURDIR)
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

.PHONY: demo example wheel test test-package test-sanitizers test-mutations test-models test-vllm lint format bench \
	docs lint-workflows clean install install-dev build-tools test-tools lint-tools
.NOTPARALLEL:

demo: install
	$(BIN)/python -m cascadekv demo

example: install $(VENV)/.requirements
	$(BIN)/python examples/smollm.py

wheel: build-tools $(VENV)/.requirements
	rm -rf dist $(BUILD)/wheel
	CASCADEKV_CUDA_ARCHITECTURES=all $(BIN)/python -m build --outdir $(BUILD)/wheel
	$(BIN)/auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl
	mv $(BUILD)/wheel/*.tar.gz dist

test: install-dev
	ctest --test-dir $(BUILD)/dev --output-on-failure --no-tests=error --parallel $(JOBS)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-models: install-dev
	CASCADEKV_TEST_ALL_MODELS=1 $(BIN)/python -m pytest --quiet --capture=no tests/python/integrations/hf/test_hf_all_models*.py

VLLM = $(abspath $(BUILD))/vllm-$(VLLM_RELEASE)
VLLM_PIP = $(VLLM)/venv/bin/python -m pip --disable-pip-version-check --quiet

test-vllm: $(VLLM)/.created
	$(MAKE) install VENV=$(VLLM)/venv BUILD=$(VLLM) CASCADEKV_CUDA=OFF CASCADEKV_VULKAN=OFF
	$(VLLM)/venv/bin/python -m pytest tests/vllm

# vLLM's wheel is for CUDA, so only its Python is used. Its sdist gives the CPU's requirements and operators.
$(VLLM)/.created: tests/vllm/build_operators.py tests/vllm/requirements.txt
	$(MAKE) build-tools VENV=$(VLLM)/venv CASCADEKV_VULKAN=OFF
	$(VLLM_PIP) install --requirement tests/vllm/requirements.txt
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM_RELEASE) $(VLLM_PIP) download vllm==$(VLLM_RELEASE) \
		--no-deps --no-binary vllm --no-build-isolation --dest $(VLLM)
	tar --extract --file $(VLLM)/vllm-$(VLLM_RELEASE).tar.gz --directory $(VLLM)
	$(VLLM_PIP) install --requirement tests/vllm/requirements.txt \
		--requirement $(VLLM)/vllm-$(VLLM_RELEASE)/requirements/common.txt
	$(VLLM_PIP) install --no-deps vllm==$(VLLM_RELEASE)
	$(VLLM)/venv/bin/python tests/vllm/build_operators.py $(VLLM)/vllm-$(VLLM_RELEASE)
	@touch $@

CONFIGURE = cmake -S . -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
	-DCMAKE_CUDA_COMPILER_LAUNCHER=ccache -DCASCADEKV_CUDA_ARCHITECTURES='$(CASCADEKV_CUDA_ARCHITECTURES)'

test-package: wheel test-tools
	$(BIN)/python -m pytest tests/package
	$(CONFIGURE) -B $(BUILD)/library
	cmake --build $(BUILD)/library
	rm -rf $(BUILD)/installed $(BUILD)/example
	cmake --install $(BUILD)/library --prefix $(BUILD)/installed
	cmake -S examples/cpp -B $(BUILD)/example -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed
	cmake --build $(BUILD)/example
	$(BUILD)/example/shared_prefix

# $(call sanitize,build folder,sanitizers,CASCADEKV_VULKAN,ctest's choice of tests)
sanitize = $(CONFIGURE) -B $(BUILD)/$(1) -DCASCADEKV_TESTS=ON -DCASCADEKV_CUDA=OFF -DCASCADEKV_VULKAN=$(3) \
		-DCMAKE_CXX_FLAGS='-g1 -fsanitize=$(2) -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS' \
		-DCMAKE_CXX_FLAGS_RELEASE=-O1 && \
	cmake --build $(BUILD)/$(1) && \
	ctest --test-dir $(BUILD)/$(1) --output-on-failure --no-tests=error --parallel $(JOBS) $(4)

test-sanitizers: export LSAN_OPTIONS = suppressions=$(abspath tests/cpp/driver_leaks.supp)
# ThreadSanitizer cannot see the locks of a Vulkan driver.
test-sanitizers: build-tools test-tools
	$(call sanitize,asan,address -fsanitize=undefined,$(CASCADEKV_VULKAN),--exclude-regex 'of_(4|16)')
	$(call sanitize,tsan,thread,OFF,--exclude-regex vulkan)

test-mutations: build-tools test-tools
	$(BIN)/python tests/mutations.py

STUBGEN = $(BIN)/python -m nanobind.stubgen --quiet --module cascadekv._core --output-file

lint: lint-tools install-dev $(if $(shell command -v micromamba),lint-workflows)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo clang-format-19 --dry-run; clang-format-19 --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(STUBGEN) $(BUILD)/_core.pyi && diff python/cascadekv/_core.pyi $(BUILD)/_core.pyi
	$(BIN)/python tools/api_reference.py --check
	$(BIN)/pre-commit validate-config .pre-commit-config.yaml
	@run-clang-tidy-19 -p $(BUILD)/dev -j $(JOBS) -quiet -warnings-as-errors='*' $(filter %.cpp,$(NATIVE_SOURCES))

ACTIONLINT = $(abspath $(BUILD))/actionlint

lint-workflows:
	test -d $(ACTIONLINT) || micromamba create --yes --quiet --prefix $(ACTIONLINT) --channel conda-forge actionlint=1.7.12
	$(ACTIONLINT)/bin/actionlint .github/workflows/*.yml

docs: install-dev
	$(STUBGEN) python/cascadekv/_core.pyi
	$(BIN)/python tools/api_reference.py

format: lint-tools $(VENV)/.requirements
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@echo clang-format-19 -i; clang-format-19 -i $(NATIVE_SOURCES)

bench: install $(VENV)/.requirements
	$(BIN)/python -m benchmarks --output $(BUILD)/benchmarks $(BENCH_ARGS)

clean:
	rm -rf $(BUILD) $(VENV) dist

# $(call pip_install,build folder,ON for the tests and -Werror). Without isolation, rebuilds are incremental.
pip_install = $(PIP) install --verbose --no-build-isolation . \
	-C build-dir=$(BUILD)/$(1) \
	-C cmake.define.CASCADEKV_TESTS=$(2) \
	-C cmake.define.CASCADEKV_WERROR=$(2) \
	-C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER="$$(command -v ccache)" \
	-C cmake.define.CMAKE_CUDA_COMPILER_LAUNCHER="$$(command -v ccache)"

install: build-tools
	$(call pip_install,release,OFF)

install-dev: test-tools build-tools $(VENV)/.requirements
	$(call pip_install,dev,ON)

# $(call missing,probe,package) prints the package if the probe fails. $(call apt_install,...) installs those.
missing = $$($(1) >/dev/null 2>&1 || echo $(2))
apt_install = @packages=$$(echo $(1)); [ -z "$$packages" ] || { \
	command -v apt-get >/dev/null || { echo "Install what Debian calls: $$packages" >&2; exit 1; }; \
	$(APT) update && $(APT) install --yes --no-install-recommends $$packages; }
APT = $$([ $$(id -u) = 0 ] || echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq

HAS_PYTHON_HEADERS = $(PYTHON) -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
HAS_VULKAN_LOADER = $(PYTHON) -c 'import ctypes; ctypes.CDLL("libvulkan.so.1")'
HAS_GTEST = echo | $(CXX) -E -x c++ -include gtest/gtest.h -

$(VENV)/.created:
	$(call apt_install,$(call missing,$(PYTHON) -c 'import ensurepip',python3-venv))
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet 'pip>=23.1' scikit-build-core
	@touch $@

$(VENV)/.requirements: requirements-dev.txt $(VENV)/.created
	$(PIP) install --quiet --requirement $<
	@touch $@

# The build back end lists its own needs: those of pyproject.toml, and CMake and Ninja if the system lacks them.
build-tools: $(VENV)/.created
	$(call apt_install,$(call missing,command -v $(CXX),g++) $(call missing,$(HAS_PYTHON_HEADERS),python3-dev))
	@$(BIN)/python -m scikit_build_core.build requires > $(VENV)/build-requires.json
	@$(BIN)/python -c 'import json, sys; print(*json.load(sys.stdin), sep="\n")' < $(VENV)/build-requires.json \
		| $(PIP) install --quiet --requirement /dev/stdin

test-tools:
	$(call apt_install,$(call missing,$(HAS_GTEST),libgtest-dev) $(call missing,command -v ccache,ccache) \
		$(call missing,$(HAS_VULKAN_LOADER),libvulkan1) \
		$(call missing,ls /usr/share/vulkan/icd.d/lvp_icd*,mesa-vulkan-drivers) \
		$(call missing,ls /usr/share/vulkan/explicit_layer.d/*khronos_validation*,vulkan-validationlayers))

lint-tools:
	$(call apt_install,$(foreach tool,clang-format-19 clang-tidy-19,$(call missing,command -v $(tool),$(tool))))

include tests/platforms/targets.mk
