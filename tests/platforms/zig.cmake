# The clang of pip's ziglang, for the target in `zig_target`.
set(CMAKE_C_COMPILER python-zig cc -target ${zig_target})
set(CMAKE_CXX_COMPILER python-zig c++ -target ${zig_target})
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
