# Tests on other drivers, processors and toolchains than this machine's own. The Makefile includes this.
#
#   make test-swiftshader  the case table on SwiftShader, which has no 64-bit integers and no narrow storage
#   make test-matrices     the cooperative-matrix shader, on conda-forge's lavapipe (needs micromamba)
#   make test-amd          compiles every pipeline with Mesa's compiler for AMD, and fails on a register spill
#   make test-neon         the quick C++ tests, cross-compiled for 64-bit Arm and run under qemu
#   make test-musl         the quick C++ tests, built with clang, libc++ and musl
#   make build-macos       compiles the library, and links the C++ example, for Apple silicon
#   make build-cuda12      compiles and links the C++ tests with nvcc 12.8 (needs micromamba)

.PHONY: test-swiftshader test-matrices test-amd test-neon test-musl build-macos build-cuda12 neon-tools zig-tools

SWIFTSHADER = $(abspath $(BUILD))/swiftshader

# Debian has it inside Chromium's package, which is only unpacked.
$(SWIFTSHADER):
	rm -rf $@.deb && mkdir -p $@.deb
	cd $@.deb && { apt-get -qq download chromium-common || { $(APT) update && apt-get -qq download chromium-common; }; }
	dpkg --extract $@.deb/*.deb $@

test-swiftshader: install-dev $(SWIFTSHADER)
	VK_ICD_FILENAMES=$(SWIFTSHADER)/usr/lib/chromium/vk_swiftshader_icd.json \
		ctest --test-dir $(BUILD)/dev --output-on-failure --no-tests=error -C OtherDriver --tests-regex other_driver

# Debian's lavapipe has no cooperative matrices. This one takes seconds for each pipeline, so the tests are few.
LAVAPIPE = $(abspath $(BUILD))/lavapipe
MATRIX_TESTS = VK_ICD_FILENAMES=$$(echo $(LAVAPIPE)/share/vulkan/icd.d/lvp_icd*.json) LP_NATIVE_VECTOR_WIDTH=256 \
	$(BUILD)/dev/tests/cpp/cascadekv_tests \
	--gtest_filter='*/Attention*cooperative:*/Known*cooperative*:*/Vulkan*cooperative-*Random*:*Widest*'

test-matrices: install-dev
	test -d $(LAVAPIPE) || micromamba create --yes --quiet --prefix $(LAVAPIPE) --channel conda-forge mesa-lavapipe
	$(MATRIX_TESTS) --gtest_list_tests | grep cooperative >/dev/null
	$(MATRIX_TESTS) --gtest_brief=1

AMD_FAMILIES ?=

test-amd: install-dev
	VK_LOADER_DRIVERS_SELECT='radeon*' $(BIN)/python tests/platforms/amd_spills.py \
		$(BUILD)/dev/tests/cpp/compile_pipelines $(AMD_FAMILIES)

# $(call cross_build,name,CMake's options): the C++ tests, and a gtest for them, with tests/platforms/name.cmake.
cross_build = cmake --toolchain $(abspath tests/platforms/$(1).cmake) -S /usr/src/googletest -B $(BUILD)/$(1)-gtest \
		-DBUILD_GMOCK=OFF -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_MESSAGE=NEVER \
		--install-prefix $(abspath $(BUILD))/$(1)-gtest/prefix && \
	cmake --build $(BUILD)/$(1)-gtest --target install && \
	cmake --toolchain $(abspath tests/platforms/$(1).cmake) -S . -B $(BUILD)/$(1) -DPython_EXECUTABLE=$(BIN)/python \
		-DCASCADEKV_CUDA=OFF -DCASCADEKV_TESTS=ON -DCASCADEKV_WERROR=ON $(2) \
		-DGTest_ROOT=$(abspath $(BUILD))/$(1)-gtest/prefix && \
	cmake --build $(BUILD)/$(1)
quick_tests = ctest --test-dir $(BUILD)/$(1) --output-on-failure --no-tests=error --tests-regex small_cases

test-neon: build-tools neon-tools
	$(call cross_build,aarch64,-DCASCADEKV_VULKAN=OFF)
	$(call quick_tests,aarch64)

test-musl: build-tools zig-tools
	$(call cross_build,musl,-DCASCADEKV_VULKAN=ON)
	$(call quick_tests,musl)

MACOS_CMAKE = cmake --toolchain $(abspath tests/platforms/macos.cmake)

build-macos: build-tools zig-tools
	$(MACOS_CMAKE) -S . -B $(BUILD)/macos -DPython_EXECUTABLE=$(BIN)/python -DCASCADEKV_CUDA=OFF -DCASCADEKV_VULKAN=ON \
		-DCASCADEKV_TESTS=OFF -DCASCADEKV_WERROR=ON --install-prefix $(abspath $(BUILD))/macos/prefix
	cmake --build $(BUILD)/macos --target install
	$(MACOS_CMAKE) -S examples/cpp -B $(BUILD)/macos/example -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/macos/prefix
	cmake --build $(BUILD)/macos/example

CUDA12 = $(abspath $(BUILD))/cuda12

build-cuda12: build-tools test-tools
	test -d $(CUDA12)/toolkit || micromamba create --yes --quiet --prefix $(CUDA12)/toolkit --channel conda-forge \
		$(foreach part,nvcc-tools nvcc-dev_linux-64 nvvm-impl cudart-dev cudart-static driver-dev,cuda-$(part)=12.8)
	$(CONFIGURE) -B $(CUDA12)/build -DCMAKE_CUDA_COMPILER=$(CUDA12)/toolkit/bin/nvcc -DCASCADEKV_CUDA=ON \
		-DCASCADEKV_VULKAN=OFF -DCASCADEKV_TESTS=ON -DCASCADEKV_WERROR=ON
	cmake --build $(CUDA12)/build

GTEST_SOURCES = $(call missing,test -d /usr/src/googletest,googletest)

neon-tools:
	$(call apt_install,$(call missing,command -v aarch64-linux-gnu-g++,g++-aarch64-linux-gnu) \
		$(call missing,command -v qemu-aarch64,qemu-user) $(GTEST_SOURCES))

# Zig's package holds clang, libc++, musl and the system headers of macOS.
zig-tools: $(VENV)/.created
	$(call apt_install,$(GTEST_SOURCES))
	$(PIP) install --quiet ziglang==0.17.0
