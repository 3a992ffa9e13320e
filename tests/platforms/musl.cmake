# A toolchain file: clang, libc++ and musl. The programs are static, so they run on any x86-64 Linux.
set(zig_target x86_64-linux-musl)
include(${CMAKE_CURRENT_LIST_DIR}/zig.cmake)
# Zig's runtime lacks what __builtin_cpu_supports reads.
execute_process(COMMAND gcc -print-libgcc-file-name OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE)
set(CMAKE_CXX_STANDARD_LIBRARIES ${libgcc})
