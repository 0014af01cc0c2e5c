cmake_minimum_required(VERSION 3.18...3.31)
project(forerun LANGUAGES NONE)

include(native/toolchain.cmake)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

add_library(core STATIC
  native/attention.cpp
  native/convolution.cpp
  native/delta_rule.cpp
  native/dispatch.cpp
  native/draft_head.cpp
  native/elementwise.cpp
  native/experts.cpp
  native/indexer.cpp
  native/isa/portable.cpp
  native/kv_cache.cpp
  native/lora.cpp
  native/pack.cpp
  native/plan.cpp
  native/pool.cpp
  native/project.cpp
  native/gptq.cpp
  native/rowwise.cpp
  native/sampler.cpp
  native/step.cpp
  native/tables.cpp)
target_include_directories(core PUBLIC native)
target_link_libraries(core PUBLIC Threads::Threads)
# Results must not depend on where the compiler chooses to fuse a multiply with an add.
target_compile_options(core PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra)

# Only an instruction set's own file is compiled for it; dispatch.cpp chooses at run time.
function(add_instruction_set name)
  target_sources(core PRIVATE native/isa/${name}.cpp)
  set_source_files_properties(native/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
else()
  set(processor ${CMAKE_SYSTEM_PROCESSOR})
endif()
if(processor MATCHES ";")
  message(FATAL_ERROR "Forerun is built for one processor at a time; name only one in ARCHFLAGS.")
elseif(processor MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avxvnni ${avx2} -mavxvnni)
  # GCC 12 warns about the deliberately undefined vectors in its own AVX-512 headers.
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> -Wno-uninitialized)
elseif(processor MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(nanobind CONFIG REQUIRED)
  # Only installing strips the symbols. `make` keeps them, so that a profiler can name the kernels.
  nanobind_add_module(_native NB_STATIC STABLE_ABI NOSTRIP
    native/bindings/draft_head.cpp
    native/bindings/module.cpp
    native/bindings/recording.cpp
    native/bindings/weights.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
else()
  add_subdirectory(tests/native)
endif()
