cmake_minimum_required(VERSION 3.18...3.31)

include(native/toolchain.cmake)
choose_windows_compiler()
project(forerun LANGUAGES NONE)
find_tools()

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
  native/system.cpp
  native/tables.cpp)
target_include_directories(core PUBLIC native)
target_link_libraries(core PUBLIC Threads::Threads)

# clang-cl takes Clang's own options only behind a prefix, and reads -Wall as every warning.
function(gnu_options result)
  if(MSVC)
    list(TRANSFORM ARGN PREPEND /clang:)
  endif()
  set(${result} ${ARGN} PARENT_SCOPE)
endfunction()

# Results must not depend on where the compiler chooses to fuse a multiply with an add, nor on
# CXXFLAGS. Whatever includes the core's headers compiles some of its arithmetic.
gnu_options(exact -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math)
gnu_options(warnings -Wall -Wextra)
target_compile_options(core PUBLIC ${exact} PRIVATE ${warnings})

if(WIN32)
  target_compile_definitions(core PUBLIC _USE_MATH_DEFINES _WIN32_WINNT=0x0A00)
  target_link_libraries(core PUBLIC synchronization)
endif()
if(MSVC)
  target_compile_options(core PRIVATE $<$<CONFIG:Release>:/clang:-O3>)  # as everywhere else
elseif(MINGW)
  target_link_options(core PUBLIC -static)  # Windows has none of MinGW's libraries
endif()

# Only an instruction set's own file is compiled for it; dispatch.cpp chooses at run time.
function(add_instruction_set name)
  target_sources(core PRIVATE native/isa/${name}.cpp)
  gnu_options(options ${ARGN})
  set_source_files_properties(native/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${options}")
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
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(quiet -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni ${quiet})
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
  if(FORERUN_RUNTIME_LICENSE)  # of a C library that is linked in
    install(FILES ${FORERUN_RUNTIME_LICENSE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses
      RENAME runtime.LICENSE.txt)
  endif()
endif()
if(FORERUN_TESTS OR NOT SKBUILD)
  add_subdirectory(tests/native)
endif()
