# The core's own tests, which need no Python and so also run under emulators and sanitizers.
add_executable(core_tests
  arithmetic.cpp blocks.cpp encoder.cpp kernels.cpp lora.cpp main.cpp q8_cache.cpp threads.cpp)
target_link_libraries(core_tests PRIVATE core)

option(FORERUN_SIMDE "Also test the VNNI kernels, with their intrinsics emulated by SIMDe" OFF)
if(FORERUN_SIMDE)
  set(emulated ../../native/isa/avx512.cpp ../../native/isa/avxvnni.cpp)
  add_library(emulated STATIC ${emulated})
  target_include_directories(emulated BEFORE PRIVATE simde_shim ../../native)
  target_compile_options(emulated PRIVATE -fno-inline -ffp-contract=off -Wno-psabi)
  target_compile_definitions(emulated PRIVATE
    SIMDE_NO_INLINE kAvx512Kernels=kEmulatedAvx512 kAvxVnniKernels=kEmulatedAvxVnni)
  target_link_libraries(core_tests PRIVATE emulated)
  target_compile_definitions(core_tests PRIVATE FORERUN_SIMDE)
endif()
