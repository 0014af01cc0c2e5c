"""Runs in Windows' Python: `windows_scenes.py MODEL FOLDER`, for a tiny model and an empty folder.

It prints the name of each scene that passes, and the others' tracebacks. They share one start of
Python, which is slow under Wine.
"""

import asyncio
import contextlib
import ctypes
import io
import json
import os
import queue
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import forerun
from forerun._batch.writing import open_output
from forerun._cli import main
from forerun._cli.chat.paths import files_in
from forerun._formats.atomic import explaining_writes, replacing
from forerun._machine import usable_cores, usable_memory
from forerun._system import has_bytes, is_terminal, next_in, server_loop, would_wait

MODEL, SCRATCH = map(Path, sys.argv[1:])
FORERUN = sys.executable, "-m", "forerun"
SCENES = []


def scene(function):
    SCENES.append(function)


def command(*words):
    """Its status, output and messages."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    return status, out.getvalue(), err.getvalue()


def succeeds(*words):
    status, out, err = command(*words)
    assert status == 0, err
    return out


def refusal(action):
    try:
        action()
    except forerun.ForerunError as error:
        return str(error)
    raise AssertionError("it was not refused")


def copy_of_model(name):
    """Wine 8 lacks the call behind the usual copy function."""
    return Path(shutil.copytree(MODEL, name, copy_function=shutil.copyfile)).absolute()


def tokens(model, prompt=(60, 70, 80)):
    return model.generate(list(prompt), seed=1, max_tokens=8, ignore_eos=True).tokens


def packed():
    return set(Path(os.environ["FORERUN_CACHE"]).glob("*.packed"))


def write(path, data):
    with explaining_writes(path), replacing(path) as partial:
        partial.write_bytes(data)


@scene
def an_output_is_locked_and_stays_readable():
    with open_output("out.jsonl") as output:
        output.append("one")
        assert Path("out.jsonl").read_bytes() == b"one\n"
        assert "another job is writing" in refusal(open_output("out.jsonl").__enter__)
    with contextlib.suppress(ZeroDivisionError), open_output("empty.jsonl"):
        raise ZeroDivisionError
    assert os.listdir() == ["out.jsonl"]  # noqa: PTH208


@scene
def a_replacement_waits_for_a_reader():
    (path := Path("chat.json")).write_bytes(b"old")
    threading.Timer(0.1, path.open("rb").close).start()
    write(path, b"new")
    with path.open("rb"):
        assert "close any program that has it open" in refusal(lambda: write(path, b"newer"))
    assert [(each, each.read_bytes()) for each in Path().iterdir()] == [(path, b"new")]


@scene
def a_loaded_model_is_neither_evicted_nor_removed():
    first, second, third = map(copy_of_model, "abc")
    os.environ["FORERUN_PACKED_BYTES"] = "1"
    with forerun.load(first) as model:
        (own,), before = packed(), tokens(model)
        forerun.load(second).close()
        status, _, said = command("remove", first, "--yes")
        assert status == 1 and "stop the program" in said, said
        assert own in packed() and tokens(model) == before
    forerun.load(third).close()
    assert len(packed()) == 1 and own not in packed()
    succeeds("remove", third, "--yes")
    assert not packed()


@scene
def a_model_that_changed_while_loaded_is_read_again():
    weights = copy_of_model("model") / "model.safetensors"
    with forerun.load("model") as old:
        before, data = tokens(old), weights.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        weights.write_bytes(data[:start] + data[start + 4 :] + data[start : start + 4])
        with forerun.load("model") as new:
            assert "still in use" in " ".join(new.info.notes)
            assert tokens(old) == before != (after := tokens(new))
    with forerun.load("model") as again:
        assert tokens(again) == after and "in use" not in " ".join(again.info.notes)


@scene
def the_disk_cache_outlasts_a_load():
    prompt, results = [60 + n % 100 for n in range(300)], []
    for _ in range(2):
        with forerun.load(MODEL, disk_cache_bytes=1 << 26) as model:
            results.append(model.generate(prompt, seed=1, max_tokens=8, ignore_eos=True))
    assert results[0].tokens == results[1].tokens
    assert results[0].stats.cached_tokens == 0 and results[1].stats.cached_tokens > 250
    cache = Path(os.environ["FORERUN_CACHE"])
    # Of MAX_PATH, this leaves 100 characters for the cache's folder.
    assert max(len(str(path.relative_to(cache))) for path in cache.rglob("*")) < 150


@scene
def sources_with_a_drive():
    folder = copy_of_model("my modèl 模")
    assert folder.drive == "C:"
    for source in folder, folder.as_posix(), str(folder).upper(), rf".\{folder.name}":
        succeeds("generate", "a", "-m", source, "--max-tokens=1")
    assert len(packed()) == 1
    assert str(folder) in succeeds("list")
    for missing in r"C:\no\such", "C:/no/such.gguf":
        assert f"there is no file or folder {missing}" in command("info", missing)[2]


@scene
def an_export_replaces_the_last_one():
    Path("out.gguf").write_bytes(b"older")
    succeeds("export", "out.gguf", "-m", MODEL)
    with forerun.load(MODEL) as model, forerun.load("out.gguf") as exported:
        assert tokens(exported) == tokens(model)
        succeeds("export", "out.gguf", "-m", MODEL)


@scene
def a_download_is_kept_once_and_removed():
    """The test's hub has this repository."""
    name, hub = "owner/model", Path(os.environ["HF_HUB_CACHE"])
    status, _, said = command("download", name)
    assert (status, said) == (0, ""), said
    assert len([path for path in hub.rglob("*") if path.stat().st_size > 100_000]) == 1
    with forerun.load(name) as model, forerun.load(MODEL) as same:
        assert tokens(model) == tokens(same)
    assert name in succeeds("list")
    succeeds("remove", name, "--yes")
    assert not list(hub.glob("models--*"))


@scene
def typed_names_and_wildcards():
    for name in "a b.txt", "it's.txt":
        Path(name).write_bytes("\ufeffcafé\r\n".encode("utf-16-le"))
    one, other = map(str, sorted(Path.cwd().iterdir()))
    assert files_in(f'"{one}" {other}') == [one, other]
    assert files_in(f"& '{one}'") == [one]
    assert list(map(Path, files_in(Path(one).as_uri()))) == [Path(one)]

    def prompt_tokens(*flags):
        said = succeeds("generate", "a", "-m", MODEL, "--max-tokens=1", "--json", *flags)
        return json.loads(said)["stats"]["prompt_tokens"]

    assert prompt_tokens("--file=*.txt") == prompt_tokens("--file=a b.txt", "--file=it's.txt")


@scene
def a_large_grammar_compiles():
    """It asks for more stack than a thread can have."""
    rules = "".join(f"r{n}: r{n + 1}\n" for n in range(29_000))
    with forerun.load(MODEL) as model:
        assert model.generate("x", grammar=f'start: r0\n{rules}r29000: "end"').text == "end"


@scene
def ctrl_c_ends_a_wait_for_an_answer():
    """None comes, so a wait that ignored it would never end."""
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with contextlib.suppress(KeyboardInterrupt):
        next_in(queue.SimpleQueue())
        raise AssertionError("it was not interrupted")


@scene
def a_busy_port_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as other:
        status, _, said = command("serve", "-m", MODEL, "--port", other.getsockname()[1])
    assert status == 1 and "cannot listen" in said, said


@scene
def a_server_outlasts_clients_that_hang_up():
    async def serve():
        server = await asyncio.start_server(lambda _, out: out.write(b"hi"), "127.0.0.1", 0)
        place = server.sockets[0].getsockname()
        for _ in range(20):
            with socket.create_connection(place) as rude:
                rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
        reader, writer = await asyncio.open_connection(*place)
        assert await reader.read(2) == b"hi"
        writer.close()
        server.close()

    with asyncio.Runner(loop_factory=server_loop) as runner:
        runner.run(asyncio.wait_for(serve(), 30))


@scene
def a_reader_that_leaves_is_no_failure():
    words = "generate", "a", "-m", MODEL, "-q", "--max-tokens=8000", "--ignore-eos"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*FORERUN, *words], **pipes) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@scene
def pipes_and_nul_as_input():
    with open(os.devnull) as nothing:  # noqa: PTH123
        assert nothing.isatty() and not is_terminal(nothing) and not has_bytes(nothing.fileno())
    near, far = os.pipe()
    assert would_wait(near) and not has_bytes(near)
    os.write(far, b"x")
    assert has_bytes(near) and not would_wait(near)
    os.read(near, 1)
    os.close(far)
    assert not would_wait(near) and not has_bytes(near)


@scene
def cores_and_memory():
    """The test gives Linux's figures."""
    assert abs(usable_memory() - int(os.environ["MEMORY"])) < 1 << 20
    assert 1 <= usable_cores() <= os.cpu_count()
    assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
    assert usable_cores() == 1


usual = os.environ.copy()
for number, play in enumerate(SCENES):
    began = time.perf_counter()
    (SCRATCH / str(number)).mkdir()
    os.chdir(SCRATCH / str(number))
    os.environ.clear()
    os.environ.update(usual, FORERUN_CACHE=str(SCRATCH / f"cache-{number}"))
    try:
        play()
        print(play.__name__)
    except Exception:
        traceback.print_exc()
    print(f"{play.__name__}: {time.perf_counter() - began:.1f} s", file=sys.stderr, flush=True)
