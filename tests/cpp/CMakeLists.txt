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

function(cascadekv_test name filter)
  add_test(NAME ${name} COMMAND cascadekv_tests --gtest_brief=1 --gtest_filter=${filter})
endfunction()

cascadekv_test(planner "*Planner*")
cascadekv_test(merge_matrices "Matrix/*Merge*")
cascadekv_test(cascade_matrices "Matrix/Cascade*")
cascadekv_test(small_cases "-*Planner*:Matrix/*Merge*:Matrix/Cascade*")
# The small cases force each kernel family by themselves; the matrices take the default one.
cascadekv_test(portable_kernels "Matrix/*cpu*_rows_4_*:Matrix/*cpu*_rows_3_*:Matrix/*cpu*_prefix_1024_*")
set_tests_properties(portable_kernels PROPERTIES ENVIRONMENT CASCADEKV_CPU_KERNELS=portable)
