// The C++ tests. These variables change a run:
//   CASCADEKV_TEST_REQUIRE      devices, separated by commas, whose absence is a failure and not a skip
//   CASCADEKV_TEST_FULL         1 runs every cell of the matrices on the CPU too
//   CASCADEKV_TEST_ROUNDS       how many cases each random test draws
//   CASCADEKV_TEST_FIRST_ROUND  the number of the first, which is its seed
//   CASCADEKV_TEST_CASES        the path of cases.ini, for a binary that has moved
// Names hold the device, so --gtest_filter='*cuda*' selects one.
#include <gtest/gtest.h>

#include <exception>
#include <iostream>

#ifdef __GLIBC__
#include <malloc.h>
#endif

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Reuse freed memory: faulting in fresh gigabytes for each cell takes longer than a GPU's kernels.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
  try {
    testing::InitGoogleTest(&argc, argv);  // Reads the case table.
    return RUN_ALL_TESTS();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
