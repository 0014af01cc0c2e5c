"""The Windows wheel, in Windows' Python under Wine."""

import json
import re
import resource
import subprocess
import zipfile

import pytest
from platforms import checks
from platforms.rigs import ROOT, on_host
from support.batch import batch_here, numbered, records, wait_for_lines, write_requests
from support.tiny import SMOLLM2

from forerun import _native

pytestmark = pytest.mark.slow

# Windows' own account of three pages, of 64 KiB and a little each, in a cache of 64 GiB.
COMMITTED = """
import ctypes, json
from forerun import _native

SIZE, MEM_COMMIT = (1 << 16) + 64, 0x1000
cache = _native.KvCache(1, 1, 16, 0, 1 << 20, SIZE, _native.KvFormat.f16)
memory = cache.memory()
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))

def report():
    states, info = [], (ctypes.c_uint32 * 12)()
    for page in range(3):
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(start + SIZE * page + 9000), info, 48)
        states.append(info[8] == MEM_COMMIT)
    print(json.dumps(states))

report()
cache.commit_page(0)
memory[:SIZE] = b"a" * SIZE
cache.copy_page(0, 1)
report()
cache.discard_page(0)
report()
cache.commit_page(0)
report()
assert memory[SIZE : 2 * SIZE] == b"a" * SIZE and memory[9000] == 0
"""
REFUSED = """
from forerun import _native

cache = _native.KvCache(1, 1, 16, 0, 2, 8 << 30, _native.KvFormat.f16)
try:
    cache.commit_page(1)
except MemoryError as error:
    print(error)
"""
UNFINISHED = """
import sys, forerun

model = forerun.load(sys.argv[1], threads=3, cache_bytes=1 << 36)
stream = iter(model.stream([60, 70], max_tokens=8000, ignore_eos=True))
next(stream)
print(model.info.instruction_set)
"""


def test_the_wheel_needs_only_windows_and_python(windows, tmp_path):
    assert windows.wheel.name.endswith("-cp312-abi3-win_amd64.whl")
    with zipfile.ZipFile(windows.wheel) as archive:
        extension = archive.extract("forerun/_native.pyd", tmp_path)
        (licence,) = [name for name in archive.namelist() if name.endswith("runtime.LICENSE.txt")]
        assert b"winpthreads" in archive.read(licence)
    tables = on_host("x86_64-w64-mingw32-objdump", "--private-headers", extension)
    imported = set(re.findall(r"DLL Name: (\S+)\.dll", tables))
    assert imported == {"KERNEL32", "api-ms-win-core-synch-l1-2-0", "msvcrt", "python3"}


def test_the_core(windows):
    assert checks.core_tests_passed(windows) == _native.instruction_sets()


def test_one_seed_gives_one_text(windows):
    checks.assert_the_hashes_hold(windows)


def test_generate_and_serve_with_the_page(windows, smollm2):
    lines = windows.run(*windows.python, ROOT / ".github/smoke.py").splitlines()
    files = [f"fetched {path.name}" for path in checks.PAGE.iterdir() if "LICENSE" not in path.name]
    assert sorted(lines) == sorted(["generated", *files, "served"])


def test_a_piped_chat_with_a_real_model(windows, smollm2):
    flags = "-m", SMOLLM2, "--seed=5", "--temperature=1", "--max-tokens=24", "--quiet"
    checks.assert_says_what_linux_says(
        windows, "chat", *flags, input="Say café.\r\nAgain, 你好.\r\n"
    )


def test_a_killed_batch_job_ends_as_an_unbroken_one_on_linux(windows, tiny_folder, tmp_path, capfd):
    source, out = write_requests(tmp_path / "in", numbered(400)), tmp_path / "out"
    flags = "-m", tiny_folder, "--seed=1", "--max-tokens=150", "--ignore-eos", "--no-progress"
    job = "batch", source, out, *flags
    with windows.start(*windows.python, "-m", "forerun", *job, stderr=subprocess.PIPE) as process:
        try:
            wait_for_lines(out, 1, process)
        finally:
            process.kill()
    before = out.read_bytes().splitlines(keepends=True)
    assert len(before) < 400

    windows.run(*windows.forerun, *job)
    assert out.read_bytes().startswith(before[0])  # with its timings, so it was not answered again
    assert batch_here(capfd, source, tmp_path / "linux", *flags).returncode == 0
    assert records(out) == records(tmp_path / "linux")


def test_the_cache_is_charged_for_only_the_pages_in_use(windows):
    states = map(json.loads, windows.run(*windows.python, "-c", COMMITTED).splitlines())
    assert list(states) == [[0, 0, 0], [1, 1, 0], [0, 1, 0], [1, 1, 0]]


def test_memory_that_windows_refuses_is_an_error(windows):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))

    said = windows.run(*windows.python, "-c", REFUSED, preexec_fn=limit)
    assert "no more memory for the KV cache" in said


def test_a_program_can_end_while_the_threads_work(windows, long_folder):
    done = windows.attempt(*windows.python, "-c", UNFINISHED, long_folder)
    assert (done.returncode, done.stdout.split()) == (0, _native.instruction_sets()[:1]), (
        done.stderr
    )
