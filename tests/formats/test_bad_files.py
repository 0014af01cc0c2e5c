"""Damaged files give a ForerunError: no other exception, no hang and no large allocation."""

import contextlib
import json
import random
import shutil
import struct
import tracemalloc

import pytest
from support import mutations
from support.gguf_files import write_gguf
from support.mutations import gguf_bytes, gguf_string, safetensors_bytes
from support.tiny import byte_tokenizer, random_model, user

import forerun
from forerun._formats.files import decode_text, read_json
from forerun._formats.gguf import read_gguf
from forerun._formats.safetensors import read_folder, read_header


@contextlib.contextmanager
def allocating_at_most(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


def outcomes(path, contents, use):
    """How many contents were accepted, and how many refused."""
    accepted = 0
    for number, content in enumerate(contents):
        path.write_bytes(content)
        try:
            use(path)
            accepted += 1
        except forerun.ForerunError as error:
            assert len(str(error)) < 2500
        except BaseException as error:
            error.add_note(f"mutation {number} is in {path}")
            raise
    return accepted, len(contents) - accepted


@pytest.mark.parametrize(
    ("sound", "mutate", "read"),
    [
        (mutations.small_gguf(), mutations.mutate_bytes, lambda path: read_gguf(path).tensors),
        (mutations.small_safetensors(), mutations.mutate_bytes, read_header),
        (mutations.small_safetensors(), mutations.mutate_safetensors_header, read_header),
    ],
    ids=["gguf", "safetensors", "safetensors header"],
)
def test_mutated_files_in_the_readers(tmp_path, sound, mutate, read):
    rng = random.Random(0)
    contents = [mutate(sound, rng) for _ in range(1200)]
    contents += [sound[:size] for size in range(len(sound) + 1)]
    with allocating_at_most(4 << 20):
        counts = outcomes(
            tmp_path / "m", contents, lambda path: mutations.check_tensors(read(path))
        )
    assert min(counts) > 30


def answer(source):
    with forerun.load(source, threads=1) as model:
        model.generate(user("ab"), max_tokens=2, seed=0)


@pytest.fixture(params=[40, pytest.param(200, marks=pytest.mark.slow)])
def mutation_count(request):
    return request.param


def test_whole_loads_of_a_mutated_gguf(tmp_path, mutation_count):
    model = random_model(
        hidden_size=32, num_attention_heads=2, intermediate_size=32, vocab_size=260
    )
    path = write_gguf(tmp_path / "m.gguf", model, byte_tokenizer(tmp_path / "t"), "Q4_0")
    header = min(tensor.offset for tensor in read_gguf(path).tensors.values())
    sound, rng, contents = path.read_bytes(), random.Random(0), []
    for _ in range(mutation_count):
        contents.append(mutations.mutate_gguf_value(sound, rng))
        contents.append(mutations.mutate_bytes(sound, rng, rng.choice([header, None])))
    answer(path)
    with allocating_at_most(64 << 20):
        assert min(outcomes(path, contents, answer)) > 5


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_whole_loads_of_a_mutated_folder(tiny_folder, tmp_path, name, mutation_count):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / name
    sound, rng, contents = path.read_bytes(), random.Random(0), []
    for number in range(mutation_count):
        if number % 4 == 0:
            contents.append(mutations.mutate_bytes(sound, rng, rng.choice([2000, None])))
        elif name.endswith(".json"):
            contents.append(json.dumps(mutations.mutate_json(json.loads(sound), rng)).encode())
        else:
            contents.append(mutations.mutate_safetensors_header(sound, rng))
    answer(path.parent)
    with allocating_at_most(64 << 20):
        assert min(outcomes(path, contents, lambda path: answer(path.parent))) > 0


def one_tensor(**entry):
    usual = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    return safetensors_bytes(
        {"a": usual, "b": usual | {"data_offsets": [8, 16]} | entry}, bytes(16)
    )


ONE = struct.pack("<I", 1)
KNOWN = {
    "tensors a and b overlap": gguf_bytes([], [("a", [16], 0, 0), ("b", [8], 0, 32)], bytes(64)),
    "tensor a is empty": gguf_bytes([], [("a", [0, 2**60], 0, 0)], b""),
    "tensor b is empty": gguf_bytes([], [("b", [], 24, 0)], b""),
    "truncated": gguf_bytes([], [("a", [32], 24, 2**40)], b""),
    "'k' twice": gguf_bytes([("k", 4, ONE)] * 2, [], b""),
    "2,000 bytes in a string": gguf_bytes([("k" * 2000, 4, ONE)], [], b""),
    "split.count is not": gguf_bytes([("split.count", 8, gguf_string("2"))], [], b""),
    r"alignment, \[0, 0, .{20}": gguf_bytes(
        [("general.alignment", 9, struct.pack("<IQ", 0, 9999) + bytes(9999))], [], b""
    ),
    "a and b overlap": one_tensor(data_offsets=[4, 12]),
    "b is malformed": one_tensor(shape=[True, 2]),
    "tensor b is malformed": one_tensor(dtype="I8", data_offsets=[9, 8]),
    "entry of tensor b": one_tensor(dtype="I8", data_offsets=[0, 10**4300 - 1]),
}


@pytest.mark.parametrize("message", KNOWN)
def test_damage_that_chance_seldom_does(tmp_path, message):
    path = tmp_path / "m"
    path.write_bytes(KNOWN[message])
    with pytest.raises(forerun.ModelError, match=message):
        (read_gguf if KNOWN[message].startswith(b"GGUF") else read_header)(path)


def test_the_index_names_the_shard_that_counts(tmp_path):
    for shard in "xy":
        (tmp_path / shard).write_bytes(one_tensor())
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "x", "b": "y"}}))
    assert [tensor.path.name for tensor in read_folder(tmp_path).values()] == ["x", "y"]
    index.write_text(json.dumps({"weight_map": {"a": "x\0"}}))
    with pytest.raises(forerun.ModelError, match="not the name of a file"):
        read_folder(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Why?\nSay.\n", "Почему небо синее", "空はなぜ青いの? 🙂"])
def test_text_as_editors_save_it(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding)) == text


def test_half_a_character_in_json(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"half": "\ud800", "whole": "🙂"}))
    assert read_json(tmp_path / "a.json") == {"half": "\ufffd", "whole": "🙂"}


def test_a_stray_zero_does_not_make_text_utf16():
    assert decode_text(b"copied from a terminal.\0") == "copied from a terminal.\0"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32", "utf-32-be"])
@pytest.mark.parametrize(
    "text", ["Почему?", "Привет.", "你好\n", "一二三\n", "“Why?” he said.", "¿Qué"]
)
def test_wide_text_whatever_it_starts_with(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("data", [b"Hello, world!\0 and more.", b"file one.txt\0 two"])
def test_a_zero_inside_utf8_does_not_make_it_wide(data):
    assert decode_text(data) == data.decode()
