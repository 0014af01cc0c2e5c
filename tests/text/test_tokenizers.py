"""Tokenizers from folders and GGUF files, and back into GGUF."""

import json
from dataclasses import replace

import pytest
import transformers
from support.families import family_model
from support.gguf_metadata import gguf_contents, write_values
from support.oracle import PROSE
from support.tiny import SMOLLM2, byte_tokenizer, edit_json, save_model, spaced_tokenizer
from support.trained_tokenizers import SIZE, awkward_texts, trained_bpe, trained_sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

import forerun
from forerun._formats.gguf import read_gguf
from forerun._formats.source import locate
from forerun._models.from_gguf import config_from_gguf
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf
from forerun._text.split_rules import SPLIT_RULES
from forerun._text.to_gguf import tokenizer_metadata
from forerun._text.vocabulary import Vocabulary

TEXTS = [PROSE, *awkward_texts(300)]
SCRIPTS = [
    "हिन्दी में १२३४५, தமிழ் and ภาษาไทยง่ายๆ; مَرْحَبًا q\u0301x \u0301!",
    "👩\u200d💻 ❤\ufe0f \U000e0041\U0010fffd \x00\x7f ▁a▁ \u00a0\u3000",
    "<p> </p> > </b>" + "\n" * 70 + " " * 70 + "\t" * 40 + "1234567890",
]


def through_gguf(folder, vocabulary, rows=None, **more):
    metadata = tokenizer_metadata(vocabulary, rows or vocabulary.tokenizer.get_vocab_size(), **more)
    path = write_values(folder / "vocabulary.gguf", "llama", metadata)
    return vocabulary_from_gguf(read_gguf(path)), path


def llama_cpp_vocabulary(path):
    import llama_cpp

    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: peer.tokenize(text.encode(), add_bos=False, special=True)


def split_then_bytes(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def test_byte_level_tokenizers_as_transformers_builds_them(tmp_path):
    qwen = transformers.Qwen2Tokenizer().backend_tokenizer
    qwen35 = transformers.Qwen3_5Tokenizer().backend_tokenizer
    llama3 = split_then_bytes(TikTokenConverter().pattern)
    for rule, arguments, options in [
        ("gpt-2", (), {}),
        ("qwen2", (qwen.pre_tokenizer, qwen.normalizer), {}),
        ("qwen35", (qwen35.pre_tokenizer, qwen35.normalizer), {}),
        ("llama-bpe", (llama3,), {"ignore_merges": True}),
        ("dbrx", (llama3,), {}),
    ]:
        original = trained_bpe(tmp_path, *arguments, **options)
        read, path = through_gguf(tmp_path, vocabulary_from_folder(tmp_path), SIZE + 3)
        metadata = read_gguf(path).metadata
        assert metadata["tokenizer.ggml.pre"] == rule
        assert metadata["tokenizer.ggml.tokens"][-1] == f"[PAD{SIZE + 2}]"
        for text in [*TEXTS, *SCRIPTS, "e\u0301<|im_end|> x"]:
            assert read.encode(text, True) == original.encode(text).ids
        assert read.decode(read.encode(PROSE, False)) == PROSE


def test_the_real_tokenizer_of_smollm2_survives_gguf(tmp_path):
    folder = locate(SMOLLM2, progress=False)
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    read, _ = through_gguf(tmp_path, vocabulary_from_folder(folder))
    assert [read.encode(text, True) for text in TEXTS] == [original.encode(t).ids for t in TEXTS]
    assert (
        read.templates["default"]
        == transformers.AutoTokenizer.from_pretrained(folder).chat_template
    )


def test_a_tokenizer_like_llama_2s_survives_gguf(tmp_path):
    original = spaced_tokenizer(tmp_path)
    read, _ = through_gguf(tmp_path, vocabulary_from_folder(tmp_path), end_tokens={7, 9})
    for text in ["ab abc  cab", " a</s>b", "é😀\n", ""]:
        assert read.encode(text, True) == original.encode(text).ids
    assert read.decode(read.encode("ab é", False)) == "ab é"
    assert read.end_tokens == {2, 7, 9}
    assert (read.named_tokens["bos_token"], read.named_tokens["eos_token"]) == ("<s>", "</s>")
    with pytest.raises(forerun.ModelError, match="more than 3 end tokens"):
        tokenizer_metadata(read, 268, {11})


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("model", models.WordLevel({"a": 0}, "a"), "model WordLevel"),
        ("normalizer", normalizers.Lowercase(), "step Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("pre_tokenizer", split_then_bytes("[ab]+"), r"split rule \['\[ab\]\+'\]"),
        ("pre_tokenizer", pre_tokenizers.Sequence([]), "neither byte-level"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_express(tmp_path, part, value, message):
    tokenizer = byte_tokenizer(tmp_path)
    setattr(tokenizer, part, value)
    with pytest.raises(forerun.ModelError, match=message):
        tokenizer_metadata(Vocabulary(tokenizer, {}, set(), {}), 259)


@pytest.mark.parametrize("name", ["gemma3", "phi4-mini", "granite"])
def test_a_wrong_value_in_metadata_is_a_model_error_or_harmless(tmp_path, name):
    (spaced_tokenizer if name == "gemma3" else trained_bpe)(tmp_path)
    save_model(tmp_path, family_model(name, vocab_size=SIZE))
    file, refused = read_gguf(write_values(tmp_path / "m.gguf", *gguf_contents(tmp_path))), 0
    wrongs = ["x", [], ["a b c"], ["é é"], [1], [0.5], True, 0, 1, -1, 2**64 - 1, float("nan")]
    for key in file.metadata:
        for wrong in wrongs:
            changed = replace(file, metadata=file.metadata | {key: wrong})
            try:
                config_from_gguf(changed)
                vocabulary_from_gguf(changed).encode("ab é", True)
            except forerun.ModelError:
                refused += 1
    assert refused > 6 * len(file.metadata)


GEMMA4_MARKERS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
GEMMA4_MARKERS += ["<|tool_response>", "<tool_response|>", '<|"|>']


def test_a_tokenizer_like_gemma_4s_survives_gguf_and_always_starts(tmp_path):
    trained_sentencepiece(tmp_path, prefix=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "mask_token": "</s>"}
    original = transformers.GemmaTokenizer.from_pretrained(tmp_path, add_bos_token=False, **names)
    original.add_tokens(GEMMA4_MARKERS, special_tokens=True)
    original.save_pretrained(tmp_path)
    vocabulary = vocabulary_from_folder(tmp_path)
    _, path = through_gguf(tmp_path, vocabulary)
    file = read_gguf(path)
    assert file.metadata["tokenizer.ggml.model"] == "gemma4"
    assert file.metadata["tokenizer.ggml.token_type"][-9:] == [3, 3, *[4] * 7]  # as the converter's
    early = {"tokenizer.ggml.add_bos_token": False}
    read = vocabulary_from_gguf(replace(file, metadata=file.metadata | early))
    for text in [*TEXTS, *SCRIPTS, "<|turn>a <turn|> b"]:
        assert read.encode(text, True) == vocabulary.encode(text, True)
        assert read.encode(text, True) == [original.bos_token_id, *original.encode(text)]
    assert max(read.encode_rendered(read.escaped("".join(GEMMA4_MARKERS)))) < SIZE


def test_whole_words_are_written_only_if_they_change_nothing(tmp_path):
    """gpt-oss has them, and llama.cpp's rule for it does not."""
    original = trained_bpe(tmp_path, SPLIT_RULES["gpt-4o"].pre_tokenizer(), ignore_merges=True)
    read, path = through_gguf(tmp_path, vocabulary_from_folder(tmp_path))
    assert read_gguf(path).metadata["tokenizer.ggml.pre"] == "gpt-4o"
    assert [read.encode(text, True) for text in TEXTS] == [original.encode(t).ids for t in TEXTS]
    model = json.loads(original.to_str())["model"]
    edit_json(tmp_path / "tokenizer.json", model=model | {"merges": model["merges"][:-1]})
    with pytest.raises(forerun.ModelError, match="ignore_merges on"):
        tokenizer_metadata(vocabulary_from_folder(tmp_path), SIZE)


@pytest.mark.parametrize(("last", "pieces"), [("<SPECIAL_999>", 5), ("<other>", 2)])
def test_mistrals_wrong_split_rule_is_mended(tmp_path, last, pieces):
    tokens = [*map(str, range(3)), "[INST]", *map(str, range(4, 999)), last]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = split_then_bytes(TikTokenConverter().pattern)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    splitter = vocabulary_from_folder(tmp_path).tokenizer.pre_tokenizer
    assert len(splitter.pre_tokenize_str("CamelCase123")) == pieces


def test_a_folder_with_only_mistrals_own_tokenizer(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(forerun.ModelError, match=r"tekken\.json cannot be read.*tokenizer option"):
        vocabulary_from_folder(tmp_path)


def test_a_processors_files_may_hold_the_template(tmp_path):
    spaced_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    for name in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert vocabulary_from_folder(tmp_path).templates == {"default": name}


def listed(content, **flags):
    usual = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    return {"content": content} | usual | flags


@pytest.mark.parametrize(
    ("config", "special_tokens_map"),
    [
        ({"added_tokens_decoder": {"269": listed("<b>", special=True), "268": listed("<a>")}}, {}),
        ({"added_tokens_decoder": {"2": listed("</s>", special=True, lstrip=True)}}, {}),
        ({"added_tokens_decoder": {}, "eos_token": "ab"}, {"eos_token": "c"}),
        ({"eos_token": "ab"}, {"eos_token": {"content": "c", "normalized": False}}),
        ({"additional_special_tokens": ["ab"]}, {}),
        ({"extra_special_tokens": {"turn_token": "ab"}}, {}),
    ],
    ids=str,
)
def test_tokens_that_the_tokenizers_config_adds(tmp_path, config, special_tokens_map):
    spaced_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    vocabulary, text = vocabulary_from_folder(tmp_path), "a<a> cab  </s> <b>ab c"
    assert vocabulary.encode(text, True) == expected.encode(text)
    assert vocabulary.named_tokens == expected.special_tokens_map
    assert vocabulary.end_tokens == {expected.eos_token_id, expected.convert_tokens_to_ids("</s>")}


@pytest.mark.parametrize(("start", "end"), [(False, False), (True, True), (False, True)])
def test_the_flags_for_start_and_end_tokens(tmp_path, start, end):
    spaced_tokenizer(tmp_path)
    flags = {"add_bos_token": start, "add_eos_token": end}
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path, **flags).encode("ab c")
    edit_json(tmp_path / "tokenizer_config.json", **flags)
    vocabulary = vocabulary_from_folder(tmp_path)
    assert vocabulary.encode("ab c", True) == expected
    assert (expected[0] == 1, expected[-1] == 2) == (start, end)
    assert through_gguf(tmp_path, vocabulary)[0].encode("ab c", True) == expected


@pytest.mark.parametrize(
    "config",
    [
        {"add_bos_token": "yes"},
        {"eos_token": 2},
        {"additional_special_tokens": "<a>"},
        {"added_tokens_decoder": []},
        {"added_tokens_decoder": {"x": listed("<a>")}},
        {"added_tokens_decoder": {"268": "<a>"}},
        {"added_tokens_decoder": {"268": listed(5)}},
        {"added_tokens_decoder": {"268": listed("<a>", special="no")}},
    ],
    ids=str,
)
def test_a_wrong_type_in_the_tokenizers_config(tmp_path, config):
    spaced_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    with pytest.raises(forerun.ModelError, match=rf"{next(iter(config))}.*tokenizer_config\.json"):
        vocabulary_from_folder(tmp_path)


def test_a_merge_that_makes_no_token(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(forerun.ModelError, match=r"tokenizer\.json is damaged"):
        vocabulary_from_folder(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_llama_cpps_own_vocabulary_tests(tmp_path, name):
    from benchmarks.ggufs import llama_cpp_source

    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) - (not texts[-1]) == len(lines) > 40
    vocabulary, peer = vocabulary_from_gguf(read_gguf(path)), llama_cpp_vocabulary(path)
    again, written = through_gguf(tmp_path, vocabulary)
    for text, line in zip(texts, lines, strict=False):
        ids = [int(token) for token in line.split()]
        assert vocabulary.encode(text, False) == again.encode(text, False) == ids
        assert vocabulary.decode(ids) == text
    for text in [*TEXTS, *SCRIPTS]:
        assert vocabulary.encode(text, False) == peer(text)
    if name == "gemma-4":
        assert llama_cpp_vocabulary(written)(PROSE) == peer(PROSE)
    if name == "phi-3":
        chat = "<s><|user|>\nHi <|end|>\n<|assistant|>\n"
        assert vocabulary.encode(chat, False) == peer(chat)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT_RULES)
def test_each_split_rule_against_llama_cpp(tmp_path, name):
    """The merges are learnt without any splitting, so every cut shows."""
    trained_bpe(tmp_path, split_then_bytes())
    vocabulary = vocabulary_from_folder(tmp_path)
    vocabulary.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    metadata = tokenizer_metadata(vocabulary, SIZE) | {"tokenizer.ggml.pre": name}
    path = write_values(tmp_path / "vocabulary.gguf", "llama", metadata)
    read, peer = vocabulary_from_gguf(read_gguf(path)), llama_cpp_vocabulary(path)
    assert [read.encode(text, False) for text in TEXTS] == [peer(text) for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GemmaTokenizer"])
def test_sentencepiece_by_way_of_transformers_into_llama_cpp(tmp_path, kind):
    original = trained_sentencepiece(tmp_path, prefix=kind == "LlamaTokenizer")
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "mask_token": "</s>"}
    getattr(transformers, kind).from_pretrained(tmp_path, **names).save_pretrained(tmp_path)
    read, path = through_gguf(tmp_path, vocabulary_from_folder(tmp_path))
    peer = llama_cpp_vocabulary(path)
    for text in TEXTS:
        assert read.encode(text, False) == peer(text) == original.encode(text)
