"""The setting `suffix`, and a model's capabilities."""

import json

import gguf
import pytest
import transformers
from support.command import forerun_command
from support.gguf_files import write_gguf
from support.infill import QWEN_MARKS, infill_folder, infill_model
from support.real_vocabularies import real_template, real_vocabulary
from support.tiny import CHATML, byte_tokenizer, random_model, spaced_tokenizer, user

import forerun
from forerun._formats.gguf import read_gguf
from forerun._text.capabilities import text_capabilities
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf
from forerun._text.infill import OtherFile, infill_ends, infill_ids
from forerun._text.line_limits import LineLimits
from forerun._text.room import Room
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

ROOM = Room(4096, "the context is 4096", "raise it")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with infill_model(tmp_path_factory.mktemp("infill")) as model:
        yield model


def with_marks(tokenizer, marks, named=None, templates=None):
    tokenizer.add_special_tokens(marks)
    return Vocabulary(tokenizer, named or {}, set(), templates or {})


@pytest.mark.parametrize(
    ("layout", "ends"),
    [
        ("<|fim_prefix|> A <|fim_suffix|> B <|fim_middle|>", "<|fim_pad|> <|file_sep|>"),
        ("<|fim_prefix|> A <|fim_suffix|> B <|fim_middle|>", "<|file_separator|>"),
        ("<fim_prefix> A <fim_suffix> B <fim_middle>", "<file_sep> <repo_name>"),
        ("<｜fim▁begin｜> A <｜fim▁hole｜> B <｜fim▁end｜>", "<|EOT|>"),
        ("[SUFFIX] B [PREFIX] A", "[MIDDLE]"),
    ],
)
def test_each_familys_layout_and_ends(tmp_path, layout, ends):
    marks = [word for word in f"{layout} {ends}".split() if len(word) > 1]
    vocabulary = with_marks(byte_tokenizer(tmp_path), marks)
    spelt = vocabulary.tokenizer.id_to_token
    assert list(map(spelt, infill_ids(vocabulary, "A", "B", ROOM))) == layout.split()
    assert set(map(spelt, infill_ends(vocabulary))) == set(marks)


def test_a_gguf_may_name_marks_of_its_own(tmp_path):
    keys, tokenizer = gguf.Keys.Tokenizer, byte_tokenizer(tmp_path)
    marks = {keys.FIM_PRE_ID: "P", keys.FIM_SUF_ID: "S", keys.FIM_MID_ID: "M"}
    marks |= {keys.FIM_PAD_ID: "X", keys.FIM_REP_ID: "R", keys.FIM_SEP_ID: "F"}

    def name_marks(writer):
        for key, mark in marks.items():
            writer.add_uint32(key, tokenizer.token_to_id(mark))

    path = write_gguf(tmp_path / "m.gguf", random_model(), tokenizer, edit=name_marks)
    vocabulary = vocabulary_from_gguf(read_gguf(path))
    ids = infill_ids(vocabulary, "a", "b", ROOM, [OtherFile("c", "d")])
    assert vocabulary.decode(ids) == "Rmyproject\nFc\ndFfilename\nPaSbM"
    assert infill_ends(vocabulary) == set(map(tokenizer.token_to_id, "PSMXRF"))


@pytest.mark.slow
def test_code_llama_gets_the_tokens_that_transformers_gives(tmp_path):
    model = json.loads(real_vocabulary("llama-spm").tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    oracle = transformers.CodeLlamaTokenizer(vocab=model["vocab"], merges=merges)
    oracle.save_pretrained(tmp_path)
    vocabulary = vocabulary_from_folder(tmp_path)
    # Unlike Meta's code, transformers would put a space before a suffix that has none.
    prefix, suffix = "def f(x):\n    ", " + 1\n    return x\n"
    expected = oracle(f"{prefix}<FILL_ME>{suffix}").input_ids
    assert infill_ids(vocabulary, prefix, suffix, ROOM) == expected
    assert oracle.eot_id in infill_ends(vocabulary)


def test_only_the_prefix_gets_the_space_that_starts_a_text(tmp_path):
    vocabulary = with_marks(spaced_tokenizer(tmp_path), ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"])
    ids = infill_ids(vocabulary, "a", "b", ROOM)
    assert [*map(vocabulary.tokenizer.id_to_token, ids)] == [
        "<s>",
        "[SUFFIX]",
        "b",
        "[PREFIX]",
        "▁a",
    ]


def test_marks_that_only_the_models_files_name(tmp_path):
    named = {"prefix_token": "<p>", "suffix_token": "<s>", "middle_token": "<m>"}
    named["fim_sep_token"] = "<f>"
    vocabulary = with_marks(byte_tokenizer(tmp_path), [*named.values()], named)
    ids = infill_ids(vocabulary, "A", "B", ROOM, [OtherFile("x.py", "C\n")])
    assert vocabulary.decode(ids) == "<f>x.py\nC\n<f>filename\n<p>A<s>B<m>"


@pytest.mark.slow
def test_other_files_without_a_mark_for_them():
    vocabulary = real_vocabulary("refact")
    ids = infill_ids(vocabulary, "A", "B", ROOM, [OtherFile("x.py", "C")])
    expected = "\n\n--- x.py ---\n\nC\n\n<fim_prefix>A<fim_suffix>B<fim_middle>"
    assert vocabulary.decode(ids) == expected


def test_marks_in_the_users_text_stay_text(tmp_path):
    vocabulary = vocabulary_from_folder(infill_folder(tmp_path))
    text = "".join([*QWEN_MARKS, "<|im_end|>"])
    ids = infill_ids(vocabulary, text, text, ROOM, [OtherFile(text, text)])
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    assert [added[id].content for id in ids if id in added] == [
        *("<|repo_name|>", "<|file_sep|>", "<|file_sep|>"),
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ]
    assert vocabulary.decode(ids).count(text) == 4


@pytest.mark.parametrize(("prefix", "suffix"), [("a", "b"), ("a", ""), ("", "b"), ("", "")])
def test_the_answer_ends_at_a_mark(model, prefix, suffix):
    model.script = "x<|file_sep|>y"
    result = model.generate(prefix, suffix=suffix)
    assert model.prompts[-1] == f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert (result.text, result.finish_reason) == ("x", "stop")


def test_a_mark_ends_no_other_answer(model):
    model.script = "x<|file_sep|>y"
    assert model.generate("a").text == model.script


def test_a_mark_cannot_cut_a_constrained_answer_short(model):
    model.script = "x<|fim_pad|>"
    assert len(model.generate("a", suffix="b", regex="[ -~]{20}", seed=1).text) == 20


def test_what_cannot_have_a_suffix(model, tiny_folder):
    for prompt, message in ((user("a"), "not a chat"), ([5, 6], "not token ids")):
        with pytest.raises(forerun.SettingError, match=message):
            model.generate(prompt, suffix="")
    with pytest.raises(forerun.SettingError, match="suffix must be a string"):
        model.generate("a", suffix=["b"])
    with pytest.raises(forerun.ContextLengthError):
        model.generate("a", suffix="b" * 600)
    with forerun.load(tiny_folder) as plain, pytest.raises(forerun.SettingError, match="no tokens"):
        plain.generate("a", suffix="")


@pytest.mark.slow
def test_the_flag_and_a_batch_job(tmp_path):
    folder, flags = infill_folder(tmp_path / "model"), ["--raw", "--max-tokens", 8, "--seed", 1]
    with forerun.load(folder) as model:
        marked = "<|fim_prefix|>a<|fim_suffix|><|fim_middle|>"
        expected = model.generate(marked, max_tokens=8, seed=1).tokens
    said = forerun_command("generate", "a", "-m", folder, "--suffix", "", "--json", *flags)
    assert json.loads(said.stdout)["tokens"] == expected
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "suffix": "", "seed": 1}\n')
    forerun_command("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "-m", folder, *flags)
    assert json.loads((tmp_path / "out.jsonl").read_text())["tokens"] == expected


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("text", "limits", "expected"),
    [
        ("a\n  b\n\t\t\tc\n d\n  e", {"indent": 2}, "a\n  b\n\t\t\tc\n "),
        ("a\n\n  b", {"indent": 2}, "a\n"),
        ("a\n  b;\nc", {"indent": 2}, "a\n  b"),
        ("a\nb;", {"indent": 2}, "a\n"),
        ("a b\nc\n", {"seconds": -1}, "a b\n"),
    ],
)
def test_line_limits_in_pieces_of_any_size(text, limits, expected, size):
    stops, said = LineLimits([";"], **{"indent": 0, "seconds": 1e9} | limits), ""
    for at in range(0, len(text), size):
        said += stops.push(text[at : at + size]) if stops.found is None else ""
    assert (said, stops.found) == (expected, ";" if expected.endswith("b") else "")


@pytest.mark.parametrize(
    ("template", "marks", "expected"),
    [
        (None, [], ""),
        (None, QWEN_MARKS, "insert"),
        (None, QWEN_MARKS[:2], ""),
        (BrokenTemplate("<think> is unreadable"), [], ""),
        (CHATML, ["<think>", "</think>"], "tools"),
        pytest.param(
            "Qwen3-Coder", ["<think>", *QWEN_MARKS], "tools insert", marks=pytest.mark.slow
        ),
        pytest.param("Qwen3.5-4B", QWEN_MARKS, "tools thinking insert", marks=pytest.mark.slow),
        pytest.param("google-gemma-4-31B-it", [], "tools thinking", marks=pytest.mark.slow),
        pytest.param("openai-gpt-oss-120b", [], "tools thinking", marks=pytest.mark.slow),
    ],
)
def test_capabilities(tmp_path, template, marks, expected):
    source = real_template(template) if template and " " not in template else template
    templates = {"default": source} if source else {}
    vocabulary = with_marks(byte_tokenizer(tmp_path), marks, templates=templates)
    assert text_capabilities(vocabulary) == ["completion", *expected.split()]
