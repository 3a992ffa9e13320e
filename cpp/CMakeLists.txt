find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS src/api/*.cpp src/cache/*.cpp src/plan/*.cpp src/backends/cpu/*.cpp)
add_library(cascadekv STATIC ${core_sources} src/backends/cpu/simd/portable.cpp)
add_library(cascadekv::cascadekv ALIAS cascadekv)
target_include_directories(cascadekv PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(cascadekv PUBLIC cxx_std_20)
target_link_libraries(cascadekv PUBLIC Threads::Threads)
cascadekv_warnings(cascadekv)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(cascadekv PRIVATE src/backends/cpu/simd/avx2.cpp src/backends/cpu/simd/avx512.cpp
    src/backends/cpu/simd/pair_kernels.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(cascadekv PRIVATE src/backends/cpu/simd/neon.cpp)
endif()

if(CASCADEKV_WITH_CUDA)
  file(GLOB cuda_host_sources CONFIGURE_DEPENDS src/backends/cuda/*.cpp src/backends/cuda/hopper/*.cpp)
  file(GLOB cuda_common_kernels CONFIGURE_DEPENDS src/backends/cuda/kernels/*.cu src/backends/cuda/ampere/*.cu)
  file(GLOB cuda_hopper_kernels CONFIGURE_DEPENDS src/backends/cuda/hopper/*.cu)
  # Newer cards compile the compute_90 PTX, which unlike compute_80's takes part in dependent launches.
  set_source_files_properties(${cuda_common_kernels} PROPERTIES COMPILE_OPTIONS
    "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_90,code=sm_90;-gencode=arch=compute_90,code=compute_90")
  set_source_files_properties(${cuda_hopper_kernels} PROPERTIES COMPILE_OPTIONS
    "-gencode=arch=compute_90a,code=sm_90a")
  target_sources(cascadekv PRIVATE ${cuda_host_sources} ${cuda_common_kernels} ${cuda_hopper_kernels})
  target_include_directories(cascadekv SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(cascadekv PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -prec-div=false>)
  target_compile_definitions(cascadekv PRIVATE CASCADEKV_WITH_CUDA)
  # A program that uses the installed library need not enable the CUDA language.
  target_link_libraries(cascadekv INTERFACE $<INSTALL_INTERFACE:CUDA::cudart_static>)
endif()

if(CASCADEKV_WITH_VULKAN)
  set(shader_folder ${CMAKE_CURRENT_SOURCE_DIR}/src/backends/vulkan/shaders)
  file(GLOB vulkan_sources CONFIGURE_DEPENDS src/backends/vulkan/*.cpp)
  file(GLOB shaders CONFIGURE_DEPENDS ${shader_folder}/*.comp)
  file(GLOB shader_parts CONFIGURE_DEPENDS ${shader_folder}/*.glsl ${shader_folder}/*.py)
  foreach(shader IN LISTS shaders)
    cmake_path(GET shader STEM name)
    add_custom_command(OUTPUT ${name}_spirv.cpp
      COMMAND ${Python_EXECUTABLE} -B ${shader_folder}/embed.py ${vulkan_compiler} ${shader} ${name}_spirv.cpp
      DEPENDS ${shader} ${shader_parts} VERBATIM)
    list(APPEND vulkan_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}_spirv.cpp)
  endforeach()
  # Vulkan's structures are filled by naming the few members that are not zero.
  set_source_files_properties(${vulkan_sources} PROPERTIES COMPILE_OPTIONS "-Wno-missing-field-initializers;-isystem${vulkan_include}")
  target_sources(cascadekv PRIVATE ${vulkan_sources})
  target_link_libraries(cascadekv PRIVATE ${CMAKE_DL_LIBS})
  set_source_files_properties(src/api/registry.cpp PROPERTIES COMPILE_DEFINITIONS CASCADEKV_WITH_VULKAN)
endif()

if(CASCADEKV_PYTHON)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
  target_include_directories(_core SYSTEM PRIVATE ${dlpack_include})
  target_link_libraries(_core PRIVATE cascadekv)
  target_compile_definitions(_core PRIVATE CASCADEKV_VERSION="${PROJECT_VERSION}")
  cascadekv_warnings(_core)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Keeps the static CUDA runtime apart from a framework's.
    target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS _core LIBRARY DESTINATION cascadekv)
else()
  include(package/install.cmake)
endif()
