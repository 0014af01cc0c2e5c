# Finds a C++20 compiler and Python's headers, or says what to install.

function(stop_for_lack_of what)
  # CMake leaves indented lines as they are.
  message(FATAL_ERROR
    " Building Forerun needs ${what}.\n"
    " Install the tools below, then try again:\n"
    "   Debian 12+, Ubuntu 22.04+:  sudo apt install g++ python3-dev\n"
    "   Fedora:                     sudo dnf install gcc-c++ python3-devel\n"
    "   macOS:                      xcode-select --install   (version 15 or later)\n"
    " GCC 11 or later will do, and so will Clang 16. To choose a compiler, set CXX to its path.")
endfunction()

if(WIN32)
  message(FATAL_ERROR "Forerun does not run on Windows itself; install it under WSL.")
endif()

if(NOT CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(compiler "${CMAKE_CXX_COMPILER}")
  # Do not cache the result: it drops any arguments in CXX, and "not found" would persist after a
  # compiler is installed.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  if(NOT compiler AND NOT "$ENV{CXX}" STREQUAL "")
    stop_for_lack_of("a C++ compiler, and CXX names one that does not work: $ENV{CXX}")
  elseif(NOT compiler)
    stop_for_lack_of("a C++ compiler, and none that works was found")
  endif()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # there are none, and Clang would need clang-scan-deps

# Libraries got these parts of C++20 years after compilers took the flag.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <algorithm>
  #include <atomic>
  #include <bit>
  #include <span>
  int main() {
    int numbers[] = {1, 0};
    std::ranges::nth_element(std::span(numbers), std::span(numbers).begin());
    std::atomic<int>(1).wait(std::bit_cast<int>(0.0f));
  }]] HAS_CXX20)
if(NOT HAS_CXX20)
  # Forget this compiler, so that the next attempt in the same folder looks again.
  set(compiler "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})")
  unset(HAS_CXX20 CACHE)
  unset(CMAKE_CXX_COMPILER CACHE)
  file(REMOVE "${CMAKE_PLATFORM_INFO_DIR}/CMakeCXXCompiler.cmake")
  stop_for_lack_of("C++20, and ${compiler} or its library is too old")
endif()

if(SKBUILD)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    stop_for_lack_of("the headers of this Python, and they were not found")
  endif()
endif()
