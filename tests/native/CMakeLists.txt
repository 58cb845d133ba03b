# The fuzzer of the native parsers. tests/campaign/builds.py configures it, with Clang and libFuzzer.
cmake_minimum_required(VERSION 3.18...3.31)
project(fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(native ${CMAKE_CURRENT_SOURCE_DIR}/../../native)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${native}/*.cpp)
list(FILTER sources INCLUDE REGEX "/native/(client|cluster|copy|store|wire)/[^/]*$")
add_executable(fuzz fuzz.cpp ${sources})
target_include_directories(fuzz PRIVATE ${native})
target_compile_options(fuzz PRIVATE -fsanitize=fuzzer)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
target_precompile_headers(fuzz PRIVATE <algorithm> <condition_variable> <functional> <map> <memory> <set> <unordered_map>)
