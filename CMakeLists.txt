cmake_minimum_required(VERSION 3.18...3.31)
project(tensorway LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

option(TENSORWAY_FAULT_POINTS "For the fault campaign: let TENSORWAY_KILL_AT kill the node at a named step" OFF)
if(TENSORWAY_FAULT_POINTS)
  add_compile_definitions(TENSORWAY_FAULT_POINTS)
endif()

function(add_module name)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS PROTECT_STACK ${ARGN})
  target_include_directories(${name} PRIVATE native)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION tensorway)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
set(ucx_sources ${sources})
list(FILTER sources EXCLUDE REGEX "/native/(ucx/[^/]*|python/ucx_module.cpp)$")
list(REMOVE_ITEM ucx_sources ${sources})
add_module(_native ${sources})

# Linked by soname and installed with no RPATH: tensorway.ucx.library chooses which UCX is loaded.
find_package(ucx 1.19 CONFIG QUIET)
if(ucx_FOUND)
  add_module(_ucx ${ucx_sources})
  target_link_libraries(_ucx PRIVATE ucx::ucp ucx::ucs)
else()
  message(WARNING "UCX 1.19 or later was not found, so tensorway.ucx is not built. The rest does not need it.")
endif()

install(FILES src/eic.py DESTINATION .)
