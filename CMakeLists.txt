cmake_minimum_required(VERSION 3.18...3.31)
project(forerun LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

add_library(core STATIC
  native/attention.cpp
  native/dispatch.cpp
  native/isa/portable.cpp
  native/kv_cache.cpp
  native/pack.cpp
  native/plan.cpp
  native/pool.cpp
  native/project.cpp
  native/rowwise.cpp
  native/sampler.cpp
  native/step.cpp)
target_include_directories(core PUBLIC native)
target_link_libraries(core PUBLIC Threads::Threads)
# Results must not depend on where the compiler chooses to fuse a multiply with an add.
target_compile_options(core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(core PRIVATE native/isa/avx2.cpp)
  set_source_files_properties(native/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC native/bindings.cpp)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION forerun)
