"""Builds a wheel for another system on x86-64 Debian 12: `python cross.py windows 3.12 FOLDER`.

The release and tests/platforms both use it. It needs micromamba, which fetches the target's Python,
and the compilers that .ci/run installs. FOLDER is kept for the next run, and ends up with
`wheel/*.whl`, and the core's tests in `cmake/tests/native`.
"""

import argparse
import os
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@dataclass(frozen=True)
class Target:
    conda_platform: str
    wheel_platform: str
    extension_suffix: str  # of a module that is not built for the stable ABI
    cmake: dict[str, str]


# In the values, {python} is the target's Python, {version} is like 3.12, and {digits} is like 312.
TARGETS = {
    "windows": Target(
        "win-64",
        "win-amd64",
        ".cp{digits}-win_amd64.pyd",
        {
            "CMAKE_SYSTEM_NAME": "Windows",
            "CMAKE_SYSTEM_PROCESSOR": "AMD64",
            "CMAKE_CXX_COMPILER": "clang++-19",
            "CMAKE_CXX_COMPILER_TARGET": "x86_64-w64-mingw32",
            "CMAKE_RC_COMPILER": "x86_64-w64-mingw32-windres",
            "CMAKE_LINKER_TYPE": "LLD",
            "FORERUN_RUNTIME_LICENSE": "/usr/share/doc/mingw-w64-common/copyright",
            "Python_INCLUDE_DIR": "{python}/include",
            "Python_LIBRARY": "{python}/libs/python{digits}.lib",
            "Python_SABI_LIBRARY": "{python}/libs/python3.lib",
            "NB_SUFFIX": ".cp{digits}-win_amd64.pyd",  # nanobind would ask the build's Python
            "NB_SUFFIX_S": ".pyd",
        },
    ),
    "arm": Target(
        "linux-aarch64",
        "linux-aarch64",
        ".cpython-{digits}-aarch64-linux-gnu.so",
        {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": "aarch64",
            "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
            "Python_INCLUDE_DIR": "{python}/include/python{version}",
        },
    ),
}


def create_python(folder, version, platform, *packages):
    """Makes a conda environment, unless a whole one was made there from the same request."""
    request = ["--platform", platform, f"python={version}", *packages]
    stamp = folder / "request.txt"
    if not stamp.exists() or stamp.read_text() != str(request):
        shutil.rmtree(folder, ignore_errors=True)
        create = "micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"
        subprocess.run([*create, "--prefix", folder, *request], check=True)
        stamp.write_text(str(request))


def build_wheel(name, version, folder, tests=False):
    target, host, python = TARGETS[name], folder / "host", folder / "python"
    # The build's own Python decides the wheel's tags, so it has the same version.
    create_python(host, version, "linux-64", "pip")
    create_python(python, version, target.conda_platform)
    pip = host / "bin/python", "-m", "pip"
    subprocess.run([*pip, "install", "--quiet", *PROJECT["dependency-groups"]["build"]], check=True)

    names = {"python": python, "version": version, "digits": version.replace(".", "")}
    settings = {f"cmake.define.{key}": value.format(**names) for key, value in target.cmake.items()}
    settings |= {"cmake.define.FORERUN_TESTS": tests, "build-dir": folder / "cmake"}
    variables = {
        "PATH": f"{host / 'bin'}:{os.environ['PATH']}",
        "_PYTHON_HOST_PLATFORM": target.wheel_platform,
        "SETUPTOOLS_EXT_SUFFIX": target.extension_suffix.format(**names),
    }
    shutil.rmtree(folder / "wheel", ignore_errors=True)
    flags = [f"--config-settings={key}={value}" for key, value in settings.items()]
    flags += "--verbose", "--no-deps", "--no-build-isolation", f"--wheel-dir={folder / 'wheel'}"
    subprocess.run([*pip, "wheel", *flags, ROOT], env=os.environ | variables, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("version", help="Python's; the wheel for 3.12 also suits later ones")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tests", action="store_true", help="also build the core's tests")
    arguments = parser.parse_args()
    build_wheel(arguments.target, arguments.version, arguments.folder.resolve(), arguments.tests)
