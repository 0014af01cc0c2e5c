"""Builds and runs the C++ tests in tests/native: here, under emulation and under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from forerun import _native

ROOT = Path(__file__).parents[2]
ON_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"


def need(available, package):
    """CI installs every tool, so there a missing one is a failure."""
    if not ON_X86_LINUX:
        pytest.skip("runs from x86-64 Linux")
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install Debian's {package}")


def build(name, *definitions):
    folder = ROOT / "build/core-tests" / name
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    configure = ["cmake", "-GNinja", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release"]
    for command in ([*configure, *definitions], ["cmake", "--build", folder]):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return folder / "tests/native/core_tests"


def instruction_sets_passed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return [line.split()[1] for line in done.stdout.splitlines() if line.startswith("tested ")]


def test_every_instruction_set_of_this_processor():
    assert instruction_sets_passed(build("host")) == _native.instruction_sets()


@pytest.mark.slow
def test_a_processor_without_avx_gets_the_portable_kernels():
    need(shutil.which("qemu-x86_64"), "qemu-user")
    assert instruction_sets_passed("qemu-x86_64", "-cpu", "Nehalem", build("host")) == ["portable"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "expected"), [("max", ["neon", "portable"]), ("cortex-a53", ["portable"])]
)
def test_arm(processor, expected):
    need(shutil.which("qemu-aarch64"), "qemu-user")
    need(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    program = build(
        "aarch64",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    )
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor
    assert instruction_sets_passed(*emulator, program) == expected


@pytest.mark.slow
def test_vnni_through_simde():
    need(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    program = build("simde", "-DFORERUN_SIMDE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    assert instruction_sets_passed(program) == ["avx512", "avxvnni"]


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizers):
    need(shutil.which("setarch"), "util-linux")
    flags = f"-Og -fsanitize={sanitizers} -fno-sanitize-recover=all"
    program = build(sanitizers.replace(",", "-"), f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
    # Older sanitizer runtimes cannot cope with newer kernels' address randomisation.
    assert instruction_sets_passed("setarch", "-R", program) == _native.instruction_sets()
