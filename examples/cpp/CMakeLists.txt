# Builds against an installed cascadekv: cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.25)
project(shared_prefix LANGUAGES CXX)

find_package(cascadekv 0.1 REQUIRED)
add_executable(shared_prefix shared_prefix.cpp)
target_link_libraries(shared_prefix PRIVATE cascadekv::cascadekv)
