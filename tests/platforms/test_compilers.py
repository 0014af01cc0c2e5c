"""A source install on Windows, as far as it can be tried without Visual Studio."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from platforms.rigs import ROOT, on_host, succeeded
from support.tools import need

pytestmark = pytest.mark.slow

REMEDY = "winget install Microsoft.VisualStudio.2022.BuildTools"


def cmake(*arguments, **variables):
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = "cmake", *arguments
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def configure(folder, compiler, *definitions, **variables):
    system = "-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64"
    flags = "-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_CXX_COMPILER={compiler}"
    return cmake("-S", ROOT, "-B", folder, *system, *flags, *definitions, **variables)


def test_with_no_compiler_the_build_says_what_to_install(windows, tmp_path):
    """Windows' own CMake, with the generator that it falls back on."""
    (wheel,) = windows.downloads.glob("cmake-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if "/Help/" not in name])
    done = windows.attempt(tmp_path / "cmake/data/bin/cmake.exe", "-S", ROOT, "-B", tmp_path / "b")
    assert done.returncode == 1
    assert "Visual Studio was not found" in done.stderr and REMEDY in done.stderr, done.stderr


def test_gcc_is_refused(tmp_path):
    need(shutil.which("x86_64-w64-mingw32-g++"), "g++-mingw-w64-x86-64-posix")
    done = configure(tmp_path, "x86_64-w64-mingw32-g++")
    assert done.returncode == 1
    assert all(words in done.stderr for words in ("needs Clang on Windows", "(GNU 1", REMEDY))


@pytest.mark.parametrize("has_clang", [True, False])
def test_visual_studio_is_told_to_use_clang(tmp_path, has_clang):
    """With a stand-in for vswhere, which prints the installations that have what is asked for."""
    vswhere = tmp_path / "Microsoft Visual Studio/Installer/vswhere.exe"
    vswhere.parent.mkdir(parents=True)
    lacks = "" if has_clang else "*Llvm.ClangToolset*) ;;"
    vswhere.write_text(f'#!/bin/sh\ncase "$*" in {lacks} *"[17,18)"*) echo /VS/Tools;; esac\n')
    vswhere.chmod(0o755)
    (script := tmp_path / "script.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        set(WIN32 ON)
        set(CMAKE_HOST_WIN32 ON)
        set(CMAKE_GENERATOR "Visual Studio 17 2022")
        include("{ROOT}/native/toolchain.cmake")
        choose_windows_compiler()
        message("${{CMAKE_GENERATOR_TOOLSET}} ${{CMAKE_GENERATOR_INSTANCE}}")
    """)
    done = cmake("-P", script, **{"ProgramFiles(x86)": str(tmp_path)})
    if has_clang:
        assert (done.returncode, done.stderr) == (0, "ClangCL /VS/Tools\n")
    else:
        assert "2022 was installed without it" in done.stderr and REMEDY in done.stderr


def test_clang_cl_takes_the_flags_and_neither_fuses_nor_reorders(tmp_path):
    """Microsoft's headers are not here, so each file's flags are tried on a few lines."""
    need(shutil.which("clang-cl-19") and shutil.which("lld-link-19"), "clang-tools-19 and lld-19")
    assumed = "CMAKE_CXX_COMPILER_WORKS", "HAS_CXX20", "CMAKE_EXPORT_COMPILE_COMMANDS"
    definitions = "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY", *(f"-D{x}=1" for x in assumed)
    succeeded(configure(tmp_path, "clang-cl-19", *definitions, CXXFLAGS="/fp:fast /arch:AVX2"))
    (source := tmp_path / "sums.cpp").write_text(
        "float fused(float a, float b, float c) { return a * b + c; }\n"
        "float reordered(float a, float b) { return (a + b) - b; }\n"
    )
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).stem: shlex.split(entry["command"]) for entry in entries}
    for name in "avx2", "avx512", "avxvnni", "sampler", "kernels":
        flags = [word for word in commands[name][:-1] if not word.startswith(("/Fo", "/Fd", "--"))]
        listing = tmp_path / f"{name}.asm"
        outputs = f"/Fa{listing}", f"/Fo{tmp_path}/"
        on_host(*flags, "/WX", "-Wno-overriding-option", *outputs, "--", source)
        text = listing.read_text()
        assert "vmulss" in text and "vsubss" in text and "fmadd" not in text, name
