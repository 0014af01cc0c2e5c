"""Builds what is released, and installs it into clean environments outside the checkout."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from support.command import assert_one_line_error

import forerun

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
RELEASE = f"forerun-{forerun.__version__}"
PAGE = ROOT / "src/forerun/_server/page"
JUNK = "notes.txt", "model.gguf", "src/forerun/.DS_Store", "src/forerun/__pycache__/old.pyc"
REMEDIES = "apt install g++ python3-dev", "dnf install gcc-c++", "xcode-select --install"
# A user has neither this environment's programs nor its modules.
FOLDERS = [path for path in os.get_exec_path() if Path(path) != Path(sys.executable).parent]
USER = os.environ | {"PATH": os.pathsep.join(FOLDERS), "PYTHONPATH": ""}
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def tool(name):
    """CI installs every tool, so there a missing one is a failure."""
    return shutil.which(name) or (pytest.fail if os.getenv("CI") else pytest.skip)(f"needs {name}")


def attempt(*command, env=USER, cwd="/"):
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)


def run(*command, **where):
    done = attempt(*command, **where)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Environment:
    """An empty virtual environment, which is all that is on PATH while Forerun runs."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.forerun = folder / "bin/python", folder / "bin/forerun"
        self.pip = sys.executable, "-m", "pip", "--python", self.python
        self.alone = USER | {"PATH": str(folder / "bin")}

    def install(self, what, env):
        run(*self.pip, "install", "--no-compile", what, env=env)

    def assert_works(self):
        lines = run(self.python, ROOT / ".github/smoke.py", env=self.alone).splitlines()
        files = [f"fetched {path.name}" for path in PAGE.iterdir() if "LICENSE" not in path.name]
        assert sorted(lines) == sorted(["generated", *files, "served"])
        place = run(self.python, "-c", "import forerun; print(forerun.__file__)", env=self.alone)
        assert Path(place).is_relative_to(self.python.parents[1])


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Variables under which pip takes every dependency from a single download."""
    folder = tmp_path_factory.mktemp("downloads")
    groups = PROJECT["dependency-groups"]
    wanted = [*PROJECT["project"]["dependencies"], *groups["build"], *groups["dist"], "pip"]
    run(sys.executable, "-m", "pip", "download", "--only-binary=:all:", "-d", folder, *wanted)
    return USER | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "PIP_NO_CACHE_DIR": "1"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the checkout as it is now, with a developer's litter lying in it."""
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]:
        run(*git, *command, cwd=folder)
    for name in JUNK:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("junk")
    return folder


@pytest.fixture(scope="module")
def dist(clone, offline):
    run("make", "dist", f"PYTHON={sys.executable}", cwd=clone, env=offline | {"MAKEFLAGS": ""})
    wheel, sdist = sorted((clone / "dist").iterdir())
    return {"wheel": wheel, "sdist": sdist}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory, dist, offline):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(dist["wheel"], offline | {"PATH": environment.alone["PATH"]})
    return environment


def test_the_sdist_holds_what_a_build_needs_and_no_more(clone, dist):
    with tarfile.open(dist["sdist"]) as archive:
        names = {name.removeprefix(f"{RELEASE}/") for name in archive.getnames()}
    sources = run("git", "ls-files", "native", "src", cwd=clone).split()
    assert names == {
        *sources,
        "CMakeLists.txt",
        "LICENSE",
        "PKG-INFO",
        "README.md",
        "pyproject.toml",
    }


def test_the_wheel_holds_the_package_the_extension_and_the_licences(clone, dist):
    with zipfile.ZipFile(dist["wheel"]) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    records = {name for name in names if name.startswith(f"{RELEASE}.dist-info/")}
    sources = set(run("git", "ls-files", cwd=clone / "src").split())
    assert names >= sources >= {"forerun/py.typed", "forerun/_native.pyi"}
    (extension,) = names - sources - records
    abi = "cpython-311.*" if sys.version_info < (3, 12) else "abi3"
    assert re.fullmatch(rf"forerun/_native\.{abi}\.so", extension)
    licences = {Path(name).name for name in records if "/licenses/" in name}
    assert licences == {"LICENSE", "ggml.LICENSE.txt", "marked.LICENSE.txt", "nanobind.LICENSE.txt"}


def test_the_wheel_runs_with_no_compiler(from_wheel):
    from_wheel.assert_works()


def test_the_sdist_installs_and_runs(dist, offline, tmp_path):
    environment = Environment(tmp_path)
    # The wheel was built from the same files with full optimisation, which is slow.
    environment.install(dist["sdist"], offline | {"CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O1"})
    environment.assert_works()


def test_a_git_url_installs_and_runs(clone, offline, tmp_path):
    """Built with Clang and libc++, as on a Mac."""
    chosen = {"CXX": f"{tool('clang++-19')} -stdlib=libc++"} if sys.platform == "linux" else {}
    environment = Environment(tmp_path)
    environment.install(f"git+{clone.as_uri()}", offline | chosen)
    environment.assert_works()
    (extension,) = tmp_path.glob("lib/*/site-packages/forerun/_native.*.so")
    assert b"libc++." in extension.read_bytes()


def test_every_command_opens_without_the_extras(from_wheel):
    listed = json.loads(run(*from_wheel.pip, "list", "--format=json"))
    assert not {each["name"] for each in listed} & {"executorch", "onnxruntime", "ray", "torch"}
    overview = run(from_wheel.forerun, "--help", env=from_wheel.alone)
    commands = re.findall(r"^    (\w+)  ", overview, re.MULTILINE)
    assert {"batch", "export", "generate"} < set(commands)
    for command in commands:
        usage = run(from_wheel.forerun, command, "--help", env=from_wheel.alone)
        assert usage.startswith(f"usage: forerun {command}")


def test_a_missing_extra_is_named(from_wheel, tiny_folder):
    command = from_wheel.forerun, "generate", "a", "-m", tiny_folder, "--backend", "torch"
    assert_one_line_error(attempt(*command, env=from_wheel.alone), 2, "forerun[torch]")


def test_the_onnx_extra_brings_no_torch(from_wheel, dist):
    plan = "install", "--dry-run", "--quiet", "--report=-", f"{dist['wheel']}[onnx]"
    names = {
        each["metadata"]["name"] for each in json.loads(run(*from_wheel.pip, *plan))["install"]
    }
    assert "onnxruntime" in names and "torch" not in names


@only_on_linux
def test_the_wheel_needs_only_libraries_that_every_linux_has(dist):
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", dist["wheel"]).split())
    assert re.search(r'consistent with the following platform tag: "manylinux_2_\d+_', report)


@only_on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86-64")
def test_the_wheel_runs_on_a_processor_without_avx(from_wheel, tiny_folder):
    script = (
        "import sys, forerun; model = forerun.load(sys.argv[1], quant='q8'); "
        "print(model.info.instruction_set, model.generate('abc', seed=1, max_tokens=20).tokens)"
    )
    command = from_wheel.python, "-c", script, tiny_folder
    expected = run(*command, env=from_wheel.alone | {"FORERUN_ISA": "portable"})
    assert run(tool("qemu-x86_64"), "-cpu", "Nehalem", *command, env=from_wheel.alone) == expected


@pytest.mark.parametrize(
    ("lacking", "cause"),
    [
        ("compiler", "needs a C++ compiler, and none that works was found"),
        ("C++20", "or its library is too old"),
        ("headers", "needs the headers of this Python"),
    ],
)
def test_a_source_install_says_what_to_install(clone, offline, tmp_path, lacking, cause):
    environment, old = Environment(tmp_path / "venv"), tmp_path / "old-compiler"
    old.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    variables = {
        "compiler": {
            "CXX": "",
            "PATH": environment.alone["PATH"],
            "CMAKE_ARGS": "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",  # or it looks beyond PATH
        },
        "C++20": {"CXX": str(old)},
        "headers": {"CMAKE_ARGS": f"-DPython_INCLUDE_DIR={tmp_path / 'absent'}"},
    }[lacking]
    done = attempt(*environment.pip, "install", "--no-deps", clone, env=offline | variables)
    assert done.returncode == 1
    ending = "\n".join(done.stderr.splitlines()[-30:])  # still on the screen
    assert all(words in ending for words in (cause, *REMEDIES)), done.stderr


def test_the_workflow_and_the_scripts_pass_their_checkers():
    shellcheck = tool("shellcheck")
    run(shellcheck, ROOT / ".ci/run")
    run(tool("actionlint"), "-shellcheck", shellcheck, *(ROOT / ".github/workflows").iterdir())


@pytest.mark.parametrize(
    ("system", "processor", "tag"),
    [
        ("linux", "x86_64", "manylinux_x86_64"),
        ("linux", "aarch64", "manylinux_aarch64"),
        ("macos", "x86_64", "macosx_x86_64"),
        ("macos", "arm64", "macosx_arm64"),
    ],
)
def test_cibuildwheel_reads_its_configuration(system, processor, tag):
    flags = "--print-build-identifiers", "--platform", system, "--archs", processor
    builds = run(sys.executable, "-m", "cibuildwheel", *flags, cwd=ROOT).split()
    assert builds == [f"cp3{minor}-{tag}" for minor in range(11, 15)]
