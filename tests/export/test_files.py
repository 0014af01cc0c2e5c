"""What lies beside an export, and the refusals that need no runtime."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import transformers
from support.command import assert_one_line_error, forerun_command
from support.tiny import CHATML, byte_tokenizer, spaced_tokenizer, user

import forerun
from forerun._backends.exported.manifest import read_manifest
from forerun._text.beside import fingerprint, read_beside, write_beside
from forerun._text.from_folder import vocabulary_from_folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def vocabularies(tmp_path_factory):
    folders = tmp_path_factory.mktemp("bytes"), tmp_path_factory.mktemp("spaced")
    byte_tokenizer(folders[0])
    spaced_tokenizer(folders[1])
    return [vocabulary_from_folder(folder) for folder in folders]


@pytest.mark.parametrize("make", [byte_tokenizer, spaced_tokenizer])
def test_transformers_reads_the_tokenizer_that_is_written(tmp_path, make):
    make(source := tmp_path / "source")
    assert (
        write_beside(tmp_path / "model.onnx", vocabulary_from_folder(source))[0].parent == tmp_path
    )
    theirs, ours = (transformers.AutoTokenizer.from_pretrained(f) for f in (source, tmp_path))
    assert ours("ab é").input_ids == theirs("ab é").input_ids
    assert ours.apply_chat_template(user("ab")) == theirs.apply_chat_template(user("ab"))
    assert ours.eos_token == theirs.eos_token


def test_named_templates_are_all_written(tmp_path):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "t"}]
    byte_tokenizer(source := tmp_path / "source", template=templates)
    write_beside(tmp_path / "model.pte", vocabulary_from_folder(source))
    written = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert written == {"default": CHATML, "tool_use": "t"}


def test_another_models_tokenizer_is_left_alone(tmp_path, vocabularies):
    first, second = vocabularies
    write_beside(tmp_path / "a.onnx", first)
    before = contents(tmp_path)
    assert write_beside(tmp_path / "b.onnx", second)[0].parent == tmp_path / "b.onnx.tokenizer"
    assert write_beside(tmp_path / "c.pte", first)[0].parent == tmp_path
    assert before.items() < contents(tmp_path).items()
    assert read_beside(tmp_path / "a.onnx", fingerprint(first)).templates["default"] == CHATML
    assert read_beside(tmp_path / "b.onnx", fingerprint(second)).named_tokens["eos_token"] == "</s>"
    write_beside(tmp_path / "b.onnx", first)
    assert read_beside(tmp_path / "b.onnx", fingerprint(first)).templates["default"] == CHATML


def test_exporting_into_the_models_own_folder_changes_nothing_there(tmp_path, tiny_folder):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    before = contents(folder)
    assert write_beside(folder / "model.onnx", vocabulary_from_folder(folder))[0].parent == folder
    assert contents(folder) == before


def test_a_missing_or_wrong_tokenizer_is_named(tmp_path, vocabularies):
    with pytest.raises(forerun.ModelError, match=r"no tokenizer\.json beside.*--tokenizer"):
        read_beside(tmp_path / "a.pte", None)
    write_beside(tmp_path / "a.pte", vocabularies[0])
    with pytest.raises(forerun.ModelError, match=r"not the one that a\.pte was exported with"):
        read_beside(tmp_path / "a.pte", fingerprint(vocabularies[1]))


def test_a_manifest_of_version_1_opens_and_a_later_one_says_to_upgrade(tmp_path):
    stored = json.loads(
        '{"version": 1, "family": "llama", "layers": 2, "parameters": 1000, "vocabulary": 259, '
        '"context": 64, "quant": "none", "weight_formats": {"f32": 1000}, "cache_bytes": 512, '
        '"end_tokens": [0, 2], "sampling": {"top_k": 5}, "tokenizer": "0123456789abcdef", '
        '"chat_template": "fedcba9876543210"}'
    )
    assert json.loads(read_manifest(tmp_path, json.dumps(stored)).to_json()) == stored
    with pytest.raises(forerun.ModelError, match="upgrade"):
        read_manifest(tmp_path, json.dumps(stored | {"version": 2}))
    with pytest.raises(forerun.ModelError, match="damaged"):
        read_manifest(tmp_path, "[1")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["out.gguf", "--include-sampler"], 2, ["--include-sampler", ".onnx"]),
        (["out.gguf", "--context", "64"], 2, ["--context", ".pte"]),
        (["out.onnx", "--context", "601"], 2, ["context is 601", "600"]),
        (["out.pte", "--context", "7"], 2, ["context is 7", "at least 8"]),
        (["absent/out.onnx"], 1, ["cannot write", "No such file"]),
    ],
)
def test_exports_that_are_refused_at_once(tmp_path, tiny_folder, arguments, status, words):
    done = forerun_command("export", tmp_path / arguments[0], *arguments[1:], "-m", tiny_folder)
    assert_one_line_error(done, status, *words)
    assert not list(tmp_path.iterdir())


def test_a_renamed_exports_weights_and_a_foreign_tokenizer_are_refused(tmp_path, tiny_folder):
    (tmp_path / "big.onnx.data").write_bytes(b"weights")
    done = forerun_command("export", tmp_path / "big.onnx", "-m", tiny_folder)
    assert_one_line_error(done, 2, "big.onnx.data", "renamed")
    spaced_tokenizer(larger := tmp_path / "larger")
    done = forerun_command("export", tmp_path / "a.pte", "-m", tiny_folder, "--tokenizer", larger)
    assert_one_line_error(done, 2, "268 tokens", "259")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_export_leaves_no_partial_file(tmp_path, tiny_folder, number):
    script = (
        "import os, gguf; gguf.GGUFWriter.write_tensor_data = lambda *_: "
        f"os.kill(os.getpid(), {number}); import forerun.__main__"
    )
    command = [sys.executable, "-c", script, "export", tmp_path / "a.gguf", "-m", tiny_folder]
    assert subprocess.run(command).returncode == 128 + number
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "absent", "extra"),
    [
        (["export", "out.onnx"], "torch", "forerun[onnx,torch]"),
        (["export", "out.pte"], "executorch", "forerun[executorch]"),
        (["generate", "Hello", "-m", "some.onnx"], "onnxruntime", "forerun[onnx]"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, tiny_folder, command, absent, extra):
    (tmp_path / "some.onnx").write_bytes(b"\x08")
    script = f"import sys; sys.modules['{absent}'] = None; import forerun.__main__"
    arguments = [command[0], "-m", tiny_folder, *command[1:]]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert_one_line_error(done, 1, absent, f'pip install "{extra}"')


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "native"}, 'backend="native"'),
        ({"backend": "torch"}, 'backend="torch"'),
        ({"device": "cuda"}, 'device="cuda"'),
        ({"dtype": "float16"}, "dtype"),
        ({"cache_bytes": 1 << 20}, "cache_bytes"),
        ({"max_batch": 2}, "batching"),
    ],
)
def test_options_that_no_program_can_honour(tmp_path, options, words):
    (tmp_path / "model.pte").touch()
    with pytest.raises(forerun.SettingError, match=words):
        forerun.load(tmp_path / "model.pte", **options)


def test_a_program_is_neither_a_draft_model_nor_a_source_to_export(tmp_path, tiny_folder):
    (program := tmp_path / "model.onnx").touch()
    with pytest.raises(forerun.ModelError, match="exported program"):
        forerun.load(tiny_folder, draft_model=program)
    done = forerun_command("export", tmp_path / "out.pte", "-m", program)
    assert_one_line_error(done, 1, "exported program")
