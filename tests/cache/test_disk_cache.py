"""The prefix cache on disk saves time after a restart, and never changes a bit."""

import contextlib
import errno
import fcntl
import gc
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
from support.command import assert_one_line_error, forerun_command
from support.engine import assert_idle_without_leaks, loop_of, page_bytes_of, wait_until
from support.families import ALL_CASES
from support.heads import save_with_mtp
from support.server import serve_command
from support.tiny import edit_json, random_model, save_model, user

import forerun
from forerun import SettingError
from forerun._backends.native import identity
from forerun._cache.disk import loans
from forerun._formats import prefix_folder
from forerun._formats.prefix_files import PrefixFiles
from forerun._formats.prefix_folder import disk_cache_usage

SETTINGS = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}
ROOMY = 1 << 30


def ids(length, seed=0):
    return random.Random(seed).choices(range(60, 200), k=length)


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefg ", k=length - 2)).join("xy")


def mostly_slow(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "prefixes"


def stored(store):
    return sorted(path for path in store.glob("*/*") if path.is_file())


def size_of(store):
    """As `du --apparent-size` has it."""
    return sum(path.lstat().st_size for path in (store, *store.rglob("*")))


class Restarts:
    """Loads the model afresh for each prompt, and checks the answer against one with no cache."""

    def __init__(self, folder, **options):
        self.folder, self.options = folder, options
        self.plain = forerun.load(folder, prefix_cache=False, **options)

    def load(self, **options):
        return forerun.load(self.folder, **{"disk_cache_bytes": ROOMY} | self.options | options)

    def check(self, model, prompt, **settings):
        self.last = model.generate(prompt, **SETTINGS | settings)
        assert self.last.logprobs == self.plain.generate(prompt, **SETTINGS | settings).logprobs
        return self.last.stats.cached_tokens

    def cached(self, prompt, **options):
        with self.load(**options) as model:
            cached = self.check(model, prompt)
            assert_idle_without_leaks(model)
        return cached


@pytest.fixture
def restarts(long_folder):
    return Restarts(long_folder)


@contextlib.contextmanager
def held(monkeypatch, method):
    """The disk's reads or writes wait until the block ends. Yields an event: one has begun."""
    begun, gate, real = threading.Event(), threading.Event(), getattr(PrefixFiles, method)

    def waiting(*arguments):
        begun.set()
        assert gate.wait(60)
        return real(*arguments)

    monkeypatch.setattr(PrefixFiles, method, waiting)
    try:
        yield begun
    finally:
        gate.set()


def test_by_default_nothing_is_created(tiny_folder, store):
    for options in {}, {"disk_cache_bytes": 0}:
        with forerun.load(tiny_folder, **options) as model:
            model.generate(ids(100), max_tokens=1)
    assert not store.exists()
    assert disk_cache_usage() == (store, 0)


def test_a_restart_finds_every_token_that_memory_would(restarts, store):
    prompt = ids(1100)
    assert restarts.cached(prompt) == 0
    whole = prompt + restarts.last.tokens
    assert len(stored(store)) == 35  # the shorter last page was replaced
    assert disk_cache_usage() == (store, sum(path.stat().st_size for path in stored(store)))
    assert restarts.cached(prompt) == 1099
    stats = restarts.last.stats
    assert stats.ttft_ms == pytest.approx(stats.tokenize_ms + stats.queue_ms + stats.prefill_ms)
    assert restarts.cached(whole + [5] * 40) == len(whole) - 1
    for length in 9, 64, 65, 95, 500:
        assert restarts.cached(prompt[:length] + [6] * 40) == length
    assert restarts.cached(prompt[:64]) == 63
    assert restarts.cached([7, *prompt[1:]]) == 0
    with restarts.load() as model:
        scores = model.score(prompt[:700], prompt[700:720])
    assert scores == restarts.plain.score(prompt[:700], prompt[700:720])


@pytest.mark.parametrize(
    ("name", "kv_cache"),
    [
        *(("llama", "q8"), ("mistral", "f16"), ("gemma3", "q8"), ("gemma4-e2b", "f16")),
        *(("qwen3_5", "f16"), ("lfm2", "f16"), ("qwen4_exp", "f16"), ("qwen4_exp", "q8")),
    ],
)
def test_a_chat_goes_on_in_every_kind_of_cache(block_folders, name, kv_cache):
    restarts = Restarts(block_folders(name), kv_cache=kv_cache)
    system = [{"role": "system", "content": text(110, 0)}]
    first = system + user(text(130, 1))
    with restarts.load(disk_cache_bytes=0) as unbroken:

        def ask(prompt):
            in_memory = unbroken.generate(prompt, **SETTINGS).stats.cached_tokens
            assert restarts.cached(prompt) >= in_memory
            return in_memory

        ask(first)
        whole = unbroken.tokenizer.encode_chat(first) + restarts.last.tokens
        assert ask(whole + ids(50)) >= len(whole) - 25
        assert ask(first) > 230
        assert ask([*first, {"role": "assistant", "content": text(40, 2)}, *user("More")]) > 230
        assert ask(system + user("A new chat")) > 100


def test_a_parting_on_disk_becomes_a_checkpoint(block_folders):
    restarts = Restarts(block_folders("qwen3_5"))
    found = [restarts.cached(ids(150) + [token] * 200) for token in (5, 6, 7)]
    assert found[:2] == [0, 0] and found[2] > 140


def test_a_head_with_a_cache_has_its_own_pages(tmp_path):
    save_with_mtp(tmp_path / "model", "qwen3_5")
    restarts, prompt = Restarts(tmp_path / "model"), ids(200)
    assert restarts.cached(prompt, draft_head=False) == 0
    guessed = []
    for expected in 0, 195:
        with restarts.load() as model:
            assert restarts.check(model, prompt, speculate="head") == expected
            guessed.append(restarts.last.stats.drafted_tokens)
    assert all(guessed)


def test_a_draft_model_stores_nothing(long_folder, tiny_folder, store):
    Restarts(long_folder).cached(ids(200))
    before, restarts = stored(store), Restarts(long_folder, draft_model=tiny_folder)
    with restarts.load() as model:
        assert restarts.check(model, ids(200), speculate="draft") == 199
    assert stored(store) == before


def test_nothing_is_used_that_other_arithmetic_made(tiny_folder, tmp_path, monkeypatch):
    folder, prompt = shutil.copytree(tiny_folder, tmp_path / "model"), ids(100)

    def is_new(**options):
        found = [Restarts(folder, **options).cached(prompt) for _ in range(2)]
        assert found[1] == 99
        return found[0] == 0

    assert is_new()
    assert not is_new(context=200, threads=1, prefill_chunk=7, cache_bytes=1 << 20)
    assert is_new(quant="none")
    assert is_new(kv_cache="q8")
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    assert is_new()
    save_model(tmp_path / "other", random_model(seed=1))
    times = (weights := folder / "model.safetensors").stat()
    weights.write_bytes((tmp_path / "other" / "model.safetensors").read_bytes())
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert is_new()
    monkeypatch.setattr(forerun, "__version__", "99")
    assert is_new()
    usual = forerun.load(folder).info.instruction_set
    monkeypatch.setenv("FORERUN_ISA", "portable")
    assert is_new() == (usual != "portable")


def test_an_upgrade_of_the_python_code_alone_counts_too(restarts, tmp_path, monkeypatch):
    package = shutil.copytree(Path(forerun.__file__).parent, tmp_path / "forerun")
    monkeypatch.setattr(forerun, "__file__", str(package / "__init__.py"))
    monkeypatch.setattr(identity, "_build", identity._build.__wrapped__)  # as in new processes
    assert [restarts.cached(ids(100)) for _ in range(2)] == [0, 99]
    with (package / "_models" / "blocks" / "base.py").open("a") as file:
        file.write("MENDED = True\n")
    assert restarts.cached(ids(100)) == 0


def test_a_context_that_changes_the_rope_has_its_own_pages(block_folders):
    folder = block_folders("phi4-mini")
    short, long = (Restarts(folder, context=context) for context in (200, 400))
    assert [each.cached(ids(100)) for each in (short, long, short, long)] == [0, 0, 99, 99]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


def swap(a, b):
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)


def replace(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


DAMAGE = {
    "emptied": lambda path, other: path.write_bytes(b""),
    "cut": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "longer": lambda path, other: os.truncate(path, path.stat().st_size + 1),
    "header": lambda path, other: flip(path, 0),
    "content": lambda path, other: flip(path, path.stat().st_size // 2),
    "checksum": lambda path, other: flip(path, -1),
    "not finite": lambda path, other: path.write_bytes(b"\xff" * path.stat().st_size),
    "swapped": swap,
    "renamed": lambda path, other: other.replace(path),
    "folder": lambda path, other: replace(path, lambda at: (at / "in").mkdir(parents=True)),
    "pipe": lambda path, other: replace(path, os.mkfifo),
    "link": lambda path, other: replace(path, lambda at: at.symlink_to(other)),
    "subfolder": lambda path, other: replace(path.parent, Path.touch),
    "tally": lambda path, other: replace(path.parents[1] / "tally", Path.mkdir) or path.unlink(),
    "all gone": lambda path, other: shutil.rmtree(path.parents[1]),
}


@pytest.mark.parametrize("damage", mostly_slow(DAMAGE, "cut", "content", "swapped", "all gone"))
def test_damage_only_costs_time_and_is_mended(block_folders, store, damage):
    # Equal tokens in every page, so that only a file's place tells them apart.
    restarts, prompt = Restarts(block_folders("qwen3_5")), ids(32) * 5
    for part in "-0-", "-state-":
        shutil.rmtree(store, ignore_errors=True)
        restarts.cached(prompt)
        files = sorted((p for p in stored(store) if part in p.name), key=lambda p: p.name[-6:])
        DAMAGE[damage](*(files[2:4] if part == "-0-" else (files[0], files[-1])))
        assert restarts.cached(prompt) < 155
        assert restarts.cached(prompt) == 155


@pytest.mark.parametrize("name", mostly_slow(["llama", "gemma3", "qwen3_5"], "qwen3_5"))
def test_one_request_also_mends_the_damage_that_it_never_read(block_folders, store, name):
    restarts = Restarts(block_folders(name))
    restarts.cached(ids(300))
    whole = restarts.cached(ids(300))
    for path in stored(store):
        path.unlink() if int(path.name[-6:]) in (1, 8) else flip(path, 500)
    assert [restarts.cached(ids(300)) for _ in range(2)] == [0, whole]


def test_a_long_prompt_reads_back_nothing_that_it_wrote(restarts, monkeypatch):
    reads = []
    monkeypatch.setattr(PrefixFiles, "read", lambda *given: reads.append(given[1]))
    restarts.cached(ids(1100))
    assert not reads


def test_the_pages_before_the_damage_are_still_used(restarts, store):
    restarts.cached(ids(300))
    for path in stored(store):
        if int(path.name[-6:]) in (4, 7):
            flip(path, 500)
    assert [restarts.cached(ids(300)) for _ in range(2)] == [128, 299]


def test_a_folder_that_cannot_be_made_gets_a_note(restarts, store, caplog):
    store.write_text("mine")
    with restarts.load() as model:
        assert [note for note in model.info.notes if f"{store}: it is not a folder" in note]
        assert restarts.check(model, ids(100)) == 0
    assert store.read_text() == "mine"
    assert not caplog.messages


def test_other_files_in_a_linked_folder_are_left_alone(restarts, store, tmp_path):
    (own := tmp_path / "data" / "a" / "notes.txt").parent.mkdir(parents=True)
    own.write_bytes(bytes(200_000))
    store.symlink_to(tmp_path / "data")
    found = [restarts.cached(ids(400, seed), disk_cache_bytes=150_000) for seed in (0, 1, 1)]
    assert found[2] and own.exists()


def test_a_budget_below_one_page_gets_a_note(restarts, store):
    with restarts.load(disk_cache_bytes=1000) as model:
        assert [note for note in model.info.notes if "disk_cache_bytes holds nothing" in note]
        restarts.check(model, ids(100))
    assert not [path for path in store.rglob("*") if path.is_file()]


def test_a_failing_disk_only_costs_time_and_is_reported_once(restarts, store, monkeypatch, caplog):
    def fail(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    restarts.cached(ids(100))
    before = stored(store)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        with restarts.load() as model:
            assert [restarts.check(model, ids(200, seed)) for seed in (0, 1)] == [100, 0]
    assert stored(store) == before
    ((logger, _, message),) = caplog.record_tuples
    assert logger == "forerun" and f"{store}: Read-only file system" in message


def test_the_last_of_the_disk_is_left_free(restarts, store, monkeypatch, caplog):
    usage = shutil.disk_usage("/")._replace(total=100 << 30, free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    restarts.cached(ids(100))
    assert not stored(store)
    assert "the disk is nearly full" in caplog.text


def test_a_suspended_writer_keeps_nobody_waiting(restarts, store, monkeypatch, caplog):
    monkeypatch.setattr(prefix_folder, "_LOCK_SECONDS", 0.05)
    restarts.cached(ids(100))
    folder = os.open(store, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert [restarts.cached(ids(200)) for _ in range(2)] == [100, 100]
    os.close(folder)
    assert "another process keeps it locked" in caplog.text


@pytest.mark.parametrize("umask", [0, 0o277])
def test_only_the_owner_has_any_rights(restarts, store, umask):
    store.mkdir(0o755)
    before = os.umask(umask)
    try:
        restarts.cached(ids(200))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (store, *store.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_models_share_the_budget_and_the_oldest_text_goes_from_its_end(
    restarts, tiny_folder, store, caplog
):
    other = Restarts(tiny_folder)
    restarts.cached(ids(400))
    budget = 80_000 + 3 * sum(path.stat().st_size + 4096 for path in stored(store))
    other.cached(ids(400, 1), disk_cache_bytes=budget)
    assert restarts.cached(ids(400), disk_cache_bytes=budget) == 399
    for seed, length in (2, 400), (3, 100):
        restarts.cached(ids(length, seed), disk_cache_bytes=budget)
        assert size_of(store) <= budget
    assert restarts.cached(ids(400)) == 399
    assert 0 < other.cached(ids(400, 1)) < 399

    # A smaller budget holds from the next load on, and a text beyond it keeps its start.
    for _ in range(2):
        cached = restarts.cached(ids(1500, 4), disk_cache_bytes=budget // 2)
        assert size_of(store) <= budget // 2
    assert cached >= 400
    assert not caplog.messages  # all that is as the user asked


def test_evicted_pages_are_found_on_disk(restarts):
    with restarts.load(cache_bytes=14 * page_bytes_of(restarts.plain)) as model:
        found = [restarts.check(model, ids(400, seed)) for seed in (0, 1, 2, 0, 1)]
        assert_idle_without_leaks(model)
    assert found == [0, 0, 0, 399, 399]


@pytest.mark.parametrize("name", mostly_slow(["llama", "gemma3", "qwen3_5"], "qwen3_5"))
@pytest.mark.parametrize("rescued", [True, False])
def test_a_slow_disk_holds_no_page(block_folders, monkeypatch, caplog, name, rescued):
    restarts = Restarts(block_folders(name))
    layout = loop_of(restarts.plain).cache.layout
    if not rescued:
        monkeypatch.setattr(loans, "_MOST_RESCUED", 0)
    small = 14 * page_bytes_of(restarts.plain) + 4 * layout.state_bytes
    with restarts.load(cache_bytes=small) as model, held(monkeypatch, "write"):
        for seed in range(5):
            restarts.check(model, ids(200, seed))
        assert_idle_without_leaks(model)
    assert caplog.text.count("the disk cannot keep up") == (not rescued)
    found = [restarts.cached(ids(200, seed)) for seed in range(5)]
    assert (min(found) >= 195) == rescued


def test_a_slow_read_stalls_nobody_and_may_be_cancelled(restarts, monkeypatch):
    restarts.cached(ids(300))
    with restarts.load() as model:
        with held(monkeypatch, "read") as begun, model.stream(ids(300), **SETTINGS):
            assert begun.wait(30)
            assert restarts.check(model, ids(100, 1)) == 0
        assert_idle_without_leaks(model)
        assert restarts.check(model, ids(300)) == 299


def test_samples_share_one_read(restarts, monkeypatch):
    restarts.cached(ids(320))
    reads, real = [], PrefixFiles.read
    monkeypatch.setattr(PrefixFiles, "read", lambda *given: reads.append(given[1]) or real(*given))
    monkeypatch.setattr(PrefixFiles, "verify", lambda *given: True)  # the writer's, of the answers
    with restarts.load() as model:
        results = model.generate_batch([ids(320)], n=6, **SETTINGS)
    assert [result.stats.cached_tokens for result in results] == [319] * 6
    assert len(reads) == 10


@pytest.mark.parametrize("name", mostly_slow(["llama", "mistral", "gemma3", "qwen4_exp"], "gemma3"))
def test_crowded_batches_give_the_same_bits(block_folders, store, name):
    restarts, chance = Restarts(block_folders(name)), random.Random(0)
    layout = loop_of(restarts.plain).cache.layout
    small = 24 * page_bytes_of(restarts.plain) + 8 * layout.state_bytes
    prompts = [
        ids(chance.randrange(300), seed % 4) + ids(chance.randrange(1, 60), seed)
        for seed in range(16)
    ]
    expected = [result.logprobs for result in restarts.plain.generate_batch(prompts, **SETTINGS)]
    for _ in range(3):
        with restarts.load(cache_bytes=small, prefill_chunk=50) as model:
            results = model.generate_batch(prompts, **SETTINGS)
            assert_idle_without_leaks(model)
        assert [result.logprobs for result in results] == expected
        for path in chance.sample(stored(store), 3):
            flip(path, 300)
    assert sum(result.stats.cached_tokens for result in results) > sum(map(len, prompts)) // 2


def test_closing_frees_the_cache_at_once(restarts):
    restarts.cached(ids(100))
    gc.disable()
    try:
        with restarts.load() as model:
            restarts.check(model, ids(200))
            backend = weakref.ref(loop_of(model)._backend)
        assert backend() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prefix_cache": False}, "disk_cache_bytes needs prefix_cache"),
        ({"backend": "torch"}, "disk_cache_bytes runs only on the native backend"),
        ({"disk_cache_bytes": -1}, "disk_cache_bytes must be"),
    ],
)
def test_contradictions_are_refused(tiny_folder, options, words):
    with pytest.raises(SettingError, match=words):
        forerun.load(tiny_folder, **{"disk_cache_bytes": ROOMY} | options)


def test_an_exported_program_refuses_it(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"unread")
    done = forerun_command("generate", "Hi", "-m", path, "--disk-cache-bytes", "1G")
    assert_one_line_error(done, 2, "disk_cache_bytes runs only on the native backend")


def test_the_command_leaves_its_prompt_for_the_next(long_folder, store):
    command = "generate", text(500, 0), "-m", long_folder, "--disk-cache-bytes", "1G", "--json"
    first, second = (
        json.loads(forerun_command(*command, "--seed", 1, "--max-tokens", 5).stdout)
        for _ in range(2)
    )
    assert second["tokens"] == first["tokens"]
    assert second["stats"]["cached_tokens"] == second["stats"]["prompt_tokens"] - 1
    listed = forerun_command("list")
    assert re.search(f"Cached prompts take .*B, in {re.escape(str(store))}", listed.stderr)


def test_a_server_stores_at_an_unload_and_at_sigterm(restarts):
    with serve_command(restarts.folder, "--disk-cache-bytes", "1G", "--keep-alive", "0.1s") as site:

        def cached(prompt):
            body = {"model": "any", "prompt": prompt, "max_tokens": 1}
            usage = site.http.post("/v1/completions", json=body).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert cached(ids(330)) == 0
        wait_until(lambda: not site.http.get("/api/ps").json()["models"])
        assert [cached(ids(330)), cached(ids(1500, 1))] == [329, 0]
        site.process.terminate()
        assert site.process.wait(30) == 0
    assert restarts.cached(ids(1500, 1)) == 1499


@pytest.mark.slow
def test_a_killed_server_has_left_its_pages(restarts, store):
    with serve_command(restarts.folder, "--disk-cache-bytes", "1G") as site:
        body = {"model": "any", "prompt": ids(330), "max_tokens": 1}
        site.http.post("/v1/completions", json=body).raise_for_status()
        wait_until(lambda: sum(path.suffix == "" for path in stored(store)) == 11)
    assert restarts.cached(ids(330)) == 329


WRITER = """
import itertools, random, sys, forerun
model = forerun.load(sys.argv[1], disk_cache_bytes=int(sys.argv[2]), threads=1)
for seed in itertools.count():
    model.generate(random.Random(seed % 40).choices(range(60, 200), k=300), max_tokens=1)
    print(seed, flush=True)
"""


@pytest.mark.slow
def test_processes_that_are_killed_while_they_share_the_store(restarts, store):
    budget = 2 << 20
    command = [sys.executable, "-c", WRITER, restarts.folder, str(budget)]
    for answers in 7, 25, 60:
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                last = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
                stack.callback(last.kill)
            assert all(last.stdout.readline() for _ in range(answers))
        assert size_of(store) <= budget
    with restarts.load() as model:
        found = [restarts.check(model, ids(300, seed)) for seed in range(40)]
    assert 299 in found
    assert not list(store.glob("*/*.partial"))


@pytest.mark.slow
def test_every_family_is_recognised_by_another_process(block_folders):
    """Nothing in a model's identity may depend on addresses, or on the order of a set."""
    script = """
import sys, forerun
for folder in sys.argv[1:]:
    model = forerun.load(folder, disk_cache_bytes=1 << 30)  # and never closed
    print(model.generate(list(range(60, 160)), max_tokens=1).stats.cached_tokens)
"""
    command = [sys.executable, "-c", script, *map(block_folders, ALL_CASES)]
    first, second = (list(map(int, subprocess.check_output(command).split())) for _ in range(2))
    assert first == [0] * len(ALL_CASES)
    assert min(second) >= 95


def test_the_closest_of_many_pages_after_one_text_is_found(restarts):
    tails = [ids(10 + seed % 20, seed // 3) + ids(9, 100 + seed) for seed in range(90)]
    with restarts.load() as model:
        model.generate_batch([ids(64) + tail for tail in tails], max_tokens=1)
    for tail in tails[::9]:
        assert restarts.cached(ids(64) + tail + [5] * 9) == 64 + len(tail)


@pytest.mark.slow
def test_a_batch_job_may_be_resumed_with_it(long_folder, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": text(100, 0)}) + "\n")
    command = "batch", source, tmp_path / "out.jsonl", "-m", long_folder, "--max-tokens", 2
    assert forerun_command(*command).returncode == 0
    (tmp_path / "out.jsonl").write_text("")
    assert forerun_command(*command, "--disk-cache-bytes", "1G").returncode == 0
    assert disk_cache_usage().size
