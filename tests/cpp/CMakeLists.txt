find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(cascadekv_tests ${support_sources} ${test_sources})
target_include_directories(cascadekv_tests PRIVATE . ${PROJECT_SOURCE_DIR}/cpp/src)
target_link_libraries(cascadekv_tests PRIVATE cascadekv GTest::gtest)
cascadekv_warnings(cascadekv_tests)
set_source_files_properties(support/cases.cpp PROPERTIES
  COMPILE_DEFINITIONS CASCADEKV_CASES_PATH="${PROJECT_SOURCE_DIR}/tests/cases.ini")
# The hot loops are all in support/, and gtest's macros are slow to optimize.
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(CASCADEKV_WITH_CUDA)
  set_property(SOURCE backward_tasks_test.cpp PROPERTY COMPILE_DEFINITIONS CASCADEKV_WITH_CUDA)
endif()
if(CASCADEKV_WITH_VULKAN)
  set_property(SOURCE vulkan_test.cpp APPEND PROPERTY COMPILE_OPTIONS
    -DCASCADEKV_WITH_VULKAN -Wno-missing-field-initializers -isystem${vulkan_include})
  add_executable(compile_pipelines ../platforms/compile_pipelines.cpp)
  target_include_directories(compile_pipelines PRIVATE ${PROJECT_SOURCE_DIR}/cpp/src)
  target_compile_options(compile_pipelines PRIVATE -Wno-missing-field-initializers -isystem${vulkan_include})
  target_link_libraries(compile_pipelines PRIVATE cascadekv)
  cascadekv_warnings(compile_pipelines)
endif()

add_executable(shared_prefix ${PROJECT_SOURCE_DIR}/examples/cpp/shared_prefix.cpp)
target_link_libraries(shared_prefix PRIVATE cascadekv)
cascadekv_warnings(shared_prefix)
add_test(NAME example COMMAND shared_prefix)

function(cascadekv_test name filter)
  add_test(NAME ${name} COMMAND cascadekv_tests --gtest_brief=1 --gtest_filter=${filter})
endfunction()

cascadekv_test(planner "*Planner*")
cascadekv_test(merge_matrices "Matrix/*Merge*-*vulkan*")
cascadekv_test(cascade_matrices "Matrix/Cascade*-*vulkan*")
cascadekv_test(small_cases "-*Planner*:Matrix/*Merge*:Matrix/Cascade*:*vulkan*")
# The small cases force each kernel family by themselves; the matrices take the default one.
cascadekv_test(portable_kernels "Matrix/*cpu*_rows_4_*:Matrix/*cpu*_rows_3_*:Matrix/*cpu*_prefix_1024_*")
set_tests_properties(portable_kernels PROPERTIES ENVIRONMENT CASCADEKV_CPU_KERNELS=portable)

# Under the validation layer, which must stay silent. The vector width sets lavapipe's subgroup size, and its
# shader cache does not tell the widths apart.
function(cascadekv_vulkan_test name lanes filter)
  math(EXPR width "32 * ${lanes}")
  cascadekv_test(${name} ${filter})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)" COST 100 ENVIRONMENT
    "VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation;LP_NATIVE_VECTOR_WIDTH=${width};MESA_SHADER_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/${name};${ARGN}")
endfunction()

set(case_table "Matrix/*vulkan*:*/SplitKv*vulkan*:*/Mobile*vulkan*:*/Shapes*vulkan*:*/Known*vulkan*:*TheDriverIsSetUp*")
cascadekv_vulkan_test(vulkan_subgroups_of_8 8 "*vulkan*")
cascadekv_vulkan_test(vulkan_subgroups_of_16 16 ${case_table})
# As the least phone: Vulkan 1.1, no optional feature, and 16 KB of shared memory.
cascadekv_vulkan_test(vulkan_baseline_subgroups_of_4 4 "*vulkan*" CASCADEKV_VULKAN_BASELINE=1)

# Only with `ctest -C OtherDriver`.
add_test(NAME other_driver CONFIGURATIONS OtherDriver
  COMMAND cascadekv_tests --gtest_brief=1 --gtest_filter=${case_table}:*/Attention*vulkan*:*/Append*vulkan*)
set_tests_properties(other_driver PROPERTIES ENVIRONMENT CASCADEKV_TEST_REQUIRE=vulkan)
