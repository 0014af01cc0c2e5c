"""Forerun's wheel, cross-compiled and installed in a Windows Python and in an arm64 one.

Each is kept under build/platforms, where a part is made again when its inputs have changed.
"""

import contextlib
import fcntl
import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from huggingface_hub.constants import HF_HUB_CACHE
from support.tools import need

ROOT = Path(__file__).parents[2]
CROSS = runpy.run_path(str(ROOT / ".github/cross.py"))
VERSION = "3.12"  # its wheel has the stable ABI
RECIPE = "pyproject.toml", ".github/cross.py", "tests/platforms/rigs.py", "tests/platforms/*.c"
SOURCES = "CMakeLists.txt", "LICENSE", "README.md", "native/**/*", "src/**/*", "tests/native/**/*"
STREAMS = "stdin", "stdout", "stderr"


def succeeded(done):
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def on_host(*command):
    return succeeded(subprocess.run(command, capture_output=True, text=True))


def digest(*patterns):
    found = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        if path.is_file() and path.suffix != ".pyc":
            found.update(bytes(path) + hashlib.sha256(path.read_bytes()).digest())
    return found.hexdigest()


@contextlib.contextmanager
def locked(path, kind=fcntl.LOCK_EX):
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield file


class Rig:
    """`python` and `forerun` are the starts of commands, for `run` and `start`."""

    def __init__(self, cache):
        self.folder = ROOT / "build/platforms" / self.name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = self.folder / "installed"  # of the Python that Forerun is installed in
        self.host_pip = self.folder / "host/bin/python", "-m", "pip"
        self.environment = os.environ | {
            "FORERUN_CACHE": self.path(cache),  # so that this build packs the weights
            "HF_HUB_CACHE": self.path(HF_HUB_CACHE),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": "",
        }

    @property
    def wheel(self):
        (wheel,) = self.folder.glob("wheel/*.whl")
        return wheel

    def path(self, path):
        return str(path)

    def start(self, *command, env=None, **options):
        """A Popen. Each Path in the command is given as the rig's programs spell it."""
        words = [self.path(word) if isinstance(word, Path) else word for word in command]
        environment = self.environment | (env or {})
        # Wine cannot hand on the files that pytest captures output in.
        options = dict.fromkeys(STREAMS, subprocess.DEVNULL) | options
        return subprocess.Popen([*self.emulator, *words], env=environment, **options)

    def attempt(self, *command, input="", encoding="utf-8", **options):
        """A CompletedProcess. With `encoding=None`, the input and the outputs are bytes."""
        pipes = dict.fromkeys(STREAMS, subprocess.PIPE)
        with self.start(*command, encoding=encoding, **pipes | options) as process:
            try:
                outputs = process.communicate(input or None)
            finally:
                process.kill()
        return subprocess.CompletedProcess(command, process.returncode, *outputs)

    def run(self, *command, **options):
        """The standard output of a command that has to succeed."""
        return succeeded(self.attempt(*command, **options))

    def prepare(self):
        need(shutil.which("micromamba"), "micromamba")
        with locked(self.folder / "build.lock"):
            self.make("wheel", digest(*RECIPE, *SOURCES), self.build_wheel)
            self.make("python", digest(*RECIPE), self.install_python)
            self.make("forerun", digest(*RECIPE, *SOURCES), self.install_forerun)

    def make(self, part, inputs, recipe):
        stamp = self.folder / f"{part}.stamp"
        if not stamp.exists() or stamp.read_text() != inputs:
            stamp.unlink(missing_ok=True)
            recipe()
            stamp.write_text(inputs)

    def build_wheel(self):
        cross = sys.executable, ROOT / ".github/cross.py"
        on_host(*cross, self.name, VERSION, self.folder, "--tests")

    def install_python(self):
        shutil.rmtree(self.home, ignore_errors=True)
        platform = CROSS["TARGETS"][self.name].conda_platform
        CROSS["create_python"](self.home, VERSION, platform, "pip")


class Arm(Rig):
    """QEMU_CPU chooses the processor. Its programs cannot start others of their kind."""

    name = "arm"
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"

    def __init__(self, cache):
        super().__init__(cache)
        # QEMU's own pointer authentication is far cheaper than Arm's.
        self.environment["QEMU_CPU"] = "max,pauth-impdef=on"
        self.python = (self.home / "bin/python",)
        self.packages = self.home / f"lib/python{VERSION}/site-packages"
        self.forerun = *self.python, self.packages / "bin/forerun"
        self.core_tests = self.folder / "cmake/tests/native/core_tests"

    def prepare(self):
        need(shutil.which("qemu-aarch64"), "qemu-user")
        need(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
        super().prepare()

    def pip_install(self, *arguments):
        """With the host's pip, which also compiles the modules: under QEMU that takes minutes."""
        systems = "linux", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))
        flags = [f"--platform={system}_aarch64" for system in systems]
        flags += "--only-binary=:all:", "--upgrade", f"--target={self.packages}"
        on_host(*self.host_pip, "install", *flags, *arguments)

    def install_python(self):
        super().install_python()
        self.pip_install(self.wheel)

    def install_forerun(self):
        self.pip_install("--no-deps", self.wheel)


class Windows(Rig):
    """Windows 10, as Wine has it. `/` is drive Z, and `drive_c` is drive C."""

    name = "windows"
    emulator = ("/usr/lib/wine/wine64",)
    server = "/usr/lib/wine/wineserver64"

    def __init__(self, cache):
        super().__init__(cache)
        self.prefix, self.downloads = self.folder / "wine", self.folder / "downloads"
        self.drive_c = self.prefix / "drive_c"
        self.environment |= {
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            # NumPy needs Microsoft's C library. The rest would fetch Mono and Gecko, write menu
            # entries, and wait in a debugger.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d",
            "DISPLAY": "",
            "LC_ALL": "C.UTF-8",  # of the file names and arguments that Wine translates
            "FORERUN_CONFIG": "NUL",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.path(self.downloads),
        }
        self.python = (self.home / "python.exe",)
        self.forerun = (self.home / "Scripts/forerun.exe",)
        self.core_tests = self.folder / "cmake/tests/native/core_tests.exe"

    def path(self, path):
        return str(PureWindowsPath("Z:", path) if Path(path).is_absolute() else path)

    @contextlib.contextmanager
    def running(self):
        """Test processes share one Wine server, and the last of them stops it."""
        need(Path(self.server).exists(), "wine64")
        need(shutil.which("clang++-19") and shutil.which("ld.lld-19"), "clang-19 and lld-19")
        need(shutil.which("x86_64-w64-mingw32-g++"), "g++-mingw-w64-x86-64-posix")
        with locked(self.folder / "server.lock", fcntl.LOCK_SH) as lock:
            try:
                self.prepare()
                self.boot()
                yield self
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self.stop_server()

    def quietly(self, *command):
        """Wine's services outlive the command that starts them, and would hold its pipes open."""
        nowhere = dict.fromkeys(STREAMS, subprocess.DEVNULL)
        return subprocess.run(command, env=self.environment, **nowhere).returncode

    def boot(self):
        self.prefix.mkdir(exist_ok=True)
        self.quietly(self.server, "--persistent=600")  # fails if it is running already
        assert self.quietly(*self.emulator, "cmd", "/c", "exit") == 0

    def stop_server(self):
        self.quietly(self.server, "--kill")
        self.quietly(self.server, "--wait")

    def install_python(self):
        super().install_python()
        self.stop_server()
        for folder in self.prefix, self.downloads:
            shutil.rmtree(folder, ignore_errors=True)
        # micromamba puts pip where Linux has it.
        packages = self.home / f"lib/python{VERSION}/site-packages"
        shutil.copytree(packages, self.home / "Lib/site-packages", dirs_exist_ok=True)
        shutil.rmtree(self.home / "lib")
        (self.home / "DLLs/_wmi.pyd").unlink()  # crashes Wine 8, and `platform` can do without
        self.boot()
        assert self.quietly(*self.emulator, "winecfg", "-v", "win10") == 0
        library = self.drive_c / "windows/system32/bcryptprimitives.dll"
        source = Path(__file__).with_name("process_prng.c")
        on_host("x86_64-w64-mingw32-gcc", "-shared", "-o", library, source)

        # pip reads markers as the host's, and so would leave out colorama. A test runs CMake.
        flags = "--only-binary=:all:", "--platform=win_amd64", f"--dest={self.downloads}"
        on_host(*self.host_pip, "download", *flags, self.wheel, "colorama", "cmake")
        (self.downloads / self.wheel.name).unlink()
        self.run(*self.python, "-m", "pip", "install", "--quiet", "--no-compile", self.wheel)

    def install_forerun(self):
        self.boot()
        flags = "--no-compile", "--no-deps", "--force-reinstall"
        self.run(*self.python, "-m", "pip", "install", *flags, self.wheel)
