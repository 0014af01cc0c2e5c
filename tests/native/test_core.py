"""Builds and runs the C++ tests in tests/native: here, with emulated intrinsics, and sanitized.

tests/platforms runs them on Arm and on Windows.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.tools import need

from forerun import _native

ROOT = Path(__file__).parents[2]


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
@pytest.mark.parametrize("lacking", ["", ",-avx2", ",-fma", ",-f16c", ",-xsave"])
def test_avx2_is_chosen_only_with_all_that_it_needs(lacking):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    script = (
        "import sys; sys.path.append(sys.argv[1]); "
        "import _native; print(*_native.instruction_sets())"
    )
    python = sys.executable, "-S", "-c", script, Path(_native.__file__).parent
    found = subprocess.check_output(
        ["qemu-x86_64", "-cpu", f"Haswell{lacking}", *python], text=True
    )
    assert found.split() == (["portable"] if lacking else ["avx2", "portable"])


@pytest.mark.slow
def test_vnni_through_simde():
    need(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    if "avx2" not in _native.instruction_sets():
        pytest.skip("the emulated kernels are compared with AVX2's")
    program = build("simde", "-DFORERUN_SIMDE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    assert instruction_sets_passed(program) == ["avx512", "avxvnni", "avx2"]


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizers):
    need(shutil.which("setarch"), "util-linux")
    flags = f"-Og -fsanitize={sanitizers} -fno-sanitize-recover=all"
    program = build(sanitizers.replace(",", "-"), f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
    # Older sanitizer runtimes cannot cope with newer kernels' address randomisation.
    assert instruction_sets_passed("setarch", "-R", program) == _native.instruction_sets()
