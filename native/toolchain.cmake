# Finds a C++20 compiler and Python's headers, or says what to install.

function(stop_for_lack_of what)
  # CMake leaves indented lines as they are.
  if(WIN32)
    message(FATAL_ERROR
      " Building Forerun needs ${what}.\n"
      " Install a wheel, which needs no compiler, or Visual Studio's Build Tools with Clang:\n"
      "   winget install Microsoft.VisualStudio.2022.BuildTools --override \"--passive --wait"
      " --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"
      " --add Microsoft.VisualStudio.ComponentGroup.NativeDesktop.Llvm.Clang\"\n"
      " If you have Visual Studio, add \"C++ Clang tools for Windows\" in its installer.\n"
      " Then try again, with CXX unset.")
  endif()
  message(FATAL_ERROR
    " Building Forerun needs ${what}.\n"
    " Install the tools below, then try again:\n"
    "   Debian 12+, Ubuntu 22.04+:  sudo apt install g++ python3-dev\n"
    "   Fedora:                     sudo dnf install gcc-c++ python3-devel\n"
    "   macOS:                      xcode-select --install   (version 15 or later)\n"
    " GCC 11 or later will do, and so will Clang 16. To choose a compiler, set CXX to its path.")
endfunction()

# Also forgets the compiler, so that the next attempt in the same folder looks again.
function(refuse_compiler need fault)
  set(compiler "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})")
  unset(CMAKE_CXX_COMPILER CACHE)
  file(REMOVE "${CMAKE_PLATFORM_INFO_DIR}/CMakeCXXCompiler.cmake")
  stop_for_lack_of("${need}, and ${compiler} ${fault}")
endfunction()

# Comes before project(), which would settle on Microsoft's compiler, or fail for lack of NMake.
function(choose_windows_compiler)
  if(NOT CMAKE_HOST_WIN32 OR CMAKE_GENERATOR_TOOLSET OR CMAKE_CXX_COMPILER)
    return()
  endif()
  if(CMAKE_GENERATOR MATCHES "^Visual Studio ([0-9]+)")
    math(EXPR next "${CMAKE_MATCH_1} + 1")
    set(programs "ProgramFiles(x86)")
    execute_process(
      COMMAND "$ENV{${programs}}/Microsoft Visual Studio/Installer/vswhere.exe" -utf8 -latest
        -products * -version "[${CMAKE_MATCH_1},${next})" -property installationPath
        -requires Microsoft.VisualStudio.Component.VC.Llvm.ClangToolset
      OUTPUT_VARIABLE instance OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(NOT instance)
      stop_for_lack_of("Clang, and ${CMAKE_GENERATOR} was installed without it")
    endif()
    file(TO_CMAKE_PATH "${instance}" instance)
    set(CMAKE_GENERATOR_INSTANCE "${instance}" CACHE INTERNAL "")
    set(CMAKE_GENERATOR_TOOLSET ClangCL CACHE INTERNAL "")
    return()
  endif()
  find_program(FORERUN_NMAKE nmake)
  if(CMAKE_GENERATOR STREQUAL "NMake Makefiles" AND NOT FORERUN_NMAKE)
    stop_for_lack_of("a C++ compiler, and Visual Studio was not found")  # CMake's last resort
  endif()
  find_program(FORERUN_CLANG NAMES clang-cl clang++)
  if(FORERUN_CLANG AND "$ENV{CXX}" STREQUAL "")
    set(CMAKE_CXX_COMPILER "${FORERUN_CLANG}" CACHE FILEPATH "")
  endif()
endfunction()

macro(find_tools)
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
  if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # Microsoft's compiler has no vector extensions, and GCC misaligns AVX registers on the stack.
    refuse_compiler("Clang on Windows" "is another compiler")
  endif()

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
      using Wait = decltype(std::atomic<int>().wait(std::bit_cast<int>(0.0f)));
    }]] HAS_CXX20)
  if(NOT HAS_CXX20)
    unset(HAS_CXX20 CACHE)
    refuse_compiler("C++20" "or its library is too old")
  endif()

  if(SKBUILD)
    find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
    if(NOT Python_FOUND)
      stop_for_lack_of("the headers of this Python, and they were not found")
    endif()
  endif()
endmacro()
