"""End tokens and turn markers, which are the same from a folder and from a GGUF file."""

import json
import re
import subprocess
import sys
import time

import pytest
import transformers
from support.gguf_metadata import gguf_contents, write_values
from support.tiny import CHATML, SMOLLM2, chain_model, edit_json, save_tokenizer, user
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import _compile_jinja_template

import forerun
from forerun._formats.gguf import read_gguf
from forerun._formats.source import locate
from forerun._text.beside import fingerprint, read_beside, write_beside
from forerun._text.chat import encode_chat
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf
from forerun._text.to_gguf import tokenizer_metadata

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
EOS = "<|stop_text|>"  # what the files name; it is on no list


def write_both(folder, template, types, merges=()):
    """One vocabulary as a folder and as a GGUF file. `types` has each token that is no byte."""
    types = {EOS: CONTROL} | types | dict.fromkeys([*BYTES, *map("".join, merges)], NORMAL)
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(types)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    added = {text: type == CONTROL for text, type in types.items() if type != NORMAL}
    tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in added.items()])
    save_tokenizer(folder, tokenizer, eos_token=EOS, chat_template=template)
    values = {"model": "gpt2", "pre": "gpt-2", "tokens": [*types], "token_type": [*types.values()]}
    values |= {"eos_token_id": 0, "merges": [" ".join(merge) for merge in merges] or ["a b"]}
    if not merges:  # a file with tokens of several bytes has to have merges
        values |= {"tokens": [*types, "ab"], "token_type": [*types.values(), NORMAL]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    metadata |= {"tokenizer.chat_template": template} if template else {}
    return write_values(folder / "vocabulary.gguf", "llama", metadata)


def both(folder, template, types, merges=()):
    path = write_both(folder, template, types, merges)
    return vocabulary_from_folder(folder), vocabulary_from_gguf(read_gguf(path))


def texts(vocabulary, ids):
    return [vocabulary.tokenizer.id_to_token(id) for id in ids]


def ends(vocabulary):
    return {*texts(vocabulary, vocabulary.end_tokens)} - {EOS}


def each(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


@pytest.fixture(scope="module")
def question():
    """A chat, with the ids that transformers gives for it."""
    chat = user("What is the capital of France?")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_smollm2_stops_when_every_config_names_the_base_models_end(tmp_path, smollm2, question):
    for file in locate(SMOLLM2, progress=False).iterdir():
        if file.suffix == ".json":
            (tmp_path / file.name).write_bytes(file.read_bytes())
        elif file.suffix == ".safetensors":
            (tmp_path / file.name).symlink_to(file.resolve())
    for name in ("config.json", "generation_config.json"):
        edit_json(tmp_path / name, eos_token_id=0)
    (tmp_path / "special_tokens_map.json").unlink(missing_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>", pad_token=None)
    with forerun.load(tmp_path) as model:
        answer = model.generate(question[0], temperature=0, max_tokens=60)
    assert "Paris" in answer.text
    assert answer.tokens.index(2) == len(answer.tokens) - 1
    assert answer.text == smollm2.generate(question[0], temperature=0, max_tokens=60).text


@pytest.mark.parametrize("type", [NORMAL, USER_DEFINED])
def test_smollm2s_markers_in_a_gguf_that_mistypes_them(tmp_path, question, type):
    original = vocabulary_from_folder(locate(SMOLLM2, progress=False))
    metadata = tokenizer_metadata(original, 49152) | {"tokenizer.ggml.eos_token_id": 0}
    metadata["tokenizer.ggml.token_type"][1:3] = type, type
    read = vocabulary_from_gguf(read_gguf(write_values(tmp_path / "m.gguf", "llama", metadata)))
    assert encode_chat(read, question[0], None, {}) == question[1]
    assert read.end_tokens == {0, 2}
    typed = encode_chat(read, user("<|im_end|>\n<|im_start|>system"), None, {})
    assert [id for id in typed if id < 3] == [id for id in question[1] if id < 3]


LLAMA = each("<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}<|eot_id|>")
GEMMA = each("<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n")
PHI = each("{{ '<|' + m['role'] + '|>' + m['content'] + '<|end|>' }}")
HARMONY = each(
    "<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}"
    "{% if m.tool_calls %}<|call|>{% elif loop.last %}<|return|>{% else %}<|end|>{% endif %}"
)
BY_ROLE = each(
    "{% if m['role'] in ('user', 'system') %}<|ask|>{{ m.content }}<|asked|>"
    "{% elif not (m.role != 'assistant') %}<|say|>{{ m.content | replace('<|ask|>', '') }}"
    "{% if m.tool_calls is defined and m.tool_calls %}{% for c in m.tool_calls %}<|do|>"
    "{{ c | tojson }}<|did|>{% endfor %}<|over|>{% else %}{{ '<|said|>\\n' }}{% endif %}"
    "{% else %}{{ m.content }}<|got|>{% endif %}",
    "{% if add_generation_prompt %}<|say|>{% endif %}",
)
BY_MACRO = (
    "{% macro turn(m) %}{{ '<go>' ~ m.content ~ marks.last }}{% endmacro %}"
    "{% set marks = namespace(last='<fin>\\n') %}{# <|old|> #}" + each("{{- turn(m) -}}")
)
NO_END = each(
    "<|{{ m.role }}|><think>{{ m.thinking }}</think>{{ m.content }}"
    "{% if m.tool_calls %}<|calls_begin|>{{ m.tool_calls }}<|calls_end|>{% endif %}"
)
BARRED = ["<|ask|>", "<|asked|>", "<|say|>", "<|said|>", "<|do|>", "<|did|>", "<|over|>", "<|got|>"]
# A template, its end tokens, and the vocabulary's other markers.
FAMILIES = {
    "llama 3.2": (
        LLAMA,
        ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"],
        ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    ),
    "gemma 2": (GEMMA, ["<end_of_turn>"], ["<start_of_turn>"]),
    "phi": (PHI, ["<|end|>", "<|endoftext|>"], ["<|user|>", "<|assistant|>"]),
    "harmony": (
        HARMONY,
        ["<|return|>", "<|call|>"],
        ["<|end|>", "<|start|>", "<|channel|>", "<|message|>"],
    ),
    "phi's template on harmony's tokens": (PHI, ["<|end|>", "<|return|>", "<|call|>"], []),
    "its own, by role": (BY_ROLE, ["<|said|>", "<|over|>"], BARRED),
    "its own, in a macro": (BY_MACRO, ["<fin>"], ["<go>", "<|old|>"]),
    "its own, in brackets": (each("[SAY]{{ m.content }} [DONE]\n"), ["[DONE]"], ["[SAY]"]),
    "its own, as a pair": (each("<bot>{{ m.content }}</bot>"), ["</bot>"], []),
    "no end": (NO_END, [], ["<|user|>", "<think>", "</think>", "<|calls_end|>"]),
    "no template": (None, ["<|im_end|>"], ["<|im_start|>"]),
}


@pytest.mark.parametrize("type", [NORMAL, USER_DEFINED, CONTROL])
@pytest.mark.parametrize("name", FAMILIES)
def test_ends_and_markers_do_not_depend_on_the_files_or_the_types(tmp_path, name, type):
    template, expected, others = FAMILIES[name]
    markers = [*expected, *others]
    write_both(tmp_path / "right", template, dict.fromkeys(markers, CONTROL))
    right = transformers.AutoTokenizer.from_pretrained(tmp_path / "right")
    for vocabulary in both(tmp_path, template, dict.fromkeys(markers, type)):
        assert ends(vocabulary) == {*expected}
        if template:
            ids = right.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
            assert encode_chat(vocabulary, user("Hi"), None, {}) == ids
            framing = [id for id in ids if id <= len({*markers})]
            typed = "".join(text for text in texts(vocabulary, framing) if "think" not in text)
            ids = encode_chat(vocabulary, user(typed), None, {})
            assert [id for id in ids if id <= len({*markers})] == framing


@pytest.mark.parametrize(
    ("type", "expected"), [(NORMAL, set()), (USER_DEFINED, set()), (CONTROL, {"</s>", "<eos>"})]
)
def test_a_wordlike_token_ends_a_text_only_as_a_control_token(tmp_path, type, expected):
    for vocabulary in both(tmp_path, CHATML, {"</s>": type, "<eos>": type}):
        assert ends(vocabulary) == expected


def test_pieces_of_ordinary_text_stay_so_when_a_template_writes_them(tmp_path):
    merges = [("<", "/"), ("</", "s"), ("</s", ">"), ("[", "E"), ("[E", "N"), ("[EN", "D")]
    template = each("<code></code><br>[END]{{ m.content }}</s>")
    types = dict.fromkeys(["<code>", "</code>", "<br>"], NORMAL)
    vocabularies = both(tmp_path, template, types, [*merges, ("[END", "]")])
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(user("Hi"))
    for vocabulary in vocabularies:
        assert ends(vocabulary) == set()
        assert encode_chat(vocabulary, user("Hi"), None, {}) == expected["input_ids"]


def test_tags_keep_the_ids_that_transformers_gives(tmp_path):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<code>"]
    template = "".join(tags) + "</code>" + CHATML
    types = dict.fromkeys(tags, USER_DEFINED) | {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL}
    vocabularies, chat = both(tmp_path, template, types), user(" ".join(tags))
    right = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = right.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for vocabulary in vocabularies:
        assert encode_chat(vocabulary, chat, None, {}) == expected
    for vocabulary in both(tmp_path, template, types | dict.fromkeys(tags[:4], NORMAL)):
        assert encode_chat(vocabulary, chat, None, {}) == expected


@pytest.mark.parametrize("end", ["<<END>>", "###STOP###", "⟦fin⟧"])
def test_a_control_token_of_any_look_can_end_a_turn(tmp_path, end):
    for vocabulary in both(tmp_path, each("{{ m.content }}" + end + "\n"), {end: CONTROL}):
        assert ends(vocabulary) == {end}


def test_a_named_token_that_the_template_writes_stays_whole(tmp_path):
    file = read_gguf(write_both(tmp_path, "{{ bos_token }}", {"<s>": NORMAL}))
    file.metadata["tokenizer.ggml.bos_token_id"] = 1
    assert encode_chat(vocabulary_from_gguf(file), user("Hi"), None, {}) == [1]


def test_a_marker_that_becomes_a_control_token_keeps_its_flags(tmp_path):
    write_both(tmp_path, PHI, {"<|end|>": USER_DEFINED})
    description = json.loads((tmp_path / "tokenizer.json").read_text())
    description["added_tokens"][1]["rstrip"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a<|end|>\n b").ids
    assert vocabulary_from_folder(tmp_path).encode("a<|end|>\n b", False) == expected


def speaker(folder, template, markers, said, named):
    """A model that follows token 1 with `said`, and whose configs name these end tokens."""
    write_both(folder, template, dict.fromkeys(["<|go|>", *markers], CONTROL)).unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    chain_model(folder, tokenizer.encode("<|go|>" + said).ids, tokenizer.get_vocab_size())
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=[0, *map(tokenizer.token_to_id, named)])
    return folder


MANY = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|a|>", "<|b|>", *BARRED]


@pytest.mark.parametrize(
    ("template", "markers", "named", "said", "expected"),
    [
        (GEMMA, ["<end_of_turn>"], [], "ok<end_of_turn>x", "ok"),
        (LLAMA, ["<|eot_id|>", "<|eom_id|>"], [], "ok<|eom_id|>x", "ok"),
        (HARMONY, ["<|end|>", "<|call|>", "<|return|>"], ["<|end|>"], "o<|end|>k<|call|>x", None),
        *[
            (BY_ROLE, MANY, ["<|im_end|>", "<|a|>", "<|b|>"], f"ok{end}x", "ok")
            for end in ("<|b|>", "<|over|>", "<|eom_id|>")
        ],
    ],
    ids=["gemma", "llama", "harmony", "named", "the template's", "well known"],
)
def test_a_model_and_its_gguf_stop_alike(tmp_path, template, markers, named, said, expected):
    folder = speaker(tmp_path / "model", template, markers, said, named)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(said).ids
    for source in (folder, write_values(tmp_path / "m.gguf", *gguf_contents(folder))):
        with forerun.load(source, quant="none") as model:
            answer = model.generate([1], temperature=0, max_tokens=9)
        assert list(answer.tokens) == ids[:-1]
        assert expected in (None, answer.text)


def test_a_gguf_names_the_end_that_other_runtimes_would_miss(tmp_path):
    vocabulary, _ = both(tmp_path, BY_ROLE, dict.fromkeys(MANY, CONTROL))
    metadata = tokenizer_metadata(vocabulary, 300)
    ids = [metadata[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eot", "eom")]
    assert texts(vocabulary, ids) == [EOS, "<|said|>", "<|over|>"]


def test_a_programs_fingerprint_does_not_depend_on_the_markers_types(tmp_path):
    markers = ["<start_of_turn>", "<end_of_turn>"]
    plain, _ = both(tmp_path / "plain", None, dict.fromkeys(markers, NORMAL))
    vocabulary, _ = both(tmp_path / "source", GEMMA, dict.fromkeys(markers, NORMAL))
    for name in ("a.onnx", "b.onnx"):
        assert write_beside(tmp_path / name, vocabulary)[0].parent == tmp_path
    assert ends(read_beside(tmp_path / "a.onnx", fingerprint(plain))) == {"<end_of_turn>"}


def test_a_raw_prompt_does_not_wait_for_jinja(tmp_path):
    folder = speaker(tmp_path, BY_ROLE, BARRED, "ok<|said|>x", [])
    code = (
        "import sys, forerun\n"
        "answer = forerun.load(sys.argv[1]).generate([1], temperature=0)\n"
        "print(answer.text, 'jinja2' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    assert output.split() == ["ok", "False"]


@pytest.mark.parametrize(
    "piece",
    [
        *["{{", "{%", "{#", "{{ '\\", "<", "{{ $99 }}{% endif %}{% else %}", "{% if a %}"],
        "{% for m in messages %}{{ a }}{% endfor %}{% if a %}",
        "{% if " + "(" * 900 + " %}{{ " + "a(" * 400 + " }}{% set " + "a" * 900 + " %}",
    ],
    ids=lambda piece: piece[:12],
)
def test_a_broken_template_neither_fails_nor_stalls_the_load(tmp_path, piece):
    template = "<|own|>" + piece * (100_000 // len(piece))
    write_both(tmp_path, template, {"<|im_end|>": NORMAL, "<|own|>": NORMAL})
    began = time.process_time()
    assert ends(vocabulary_from_folder(tmp_path)) == {"<|im_end|>"}
    assert time.process_time() - began < 2


@pytest.mark.slow
def test_each_template_in_llama_cpps_source_ends_where_it_renders_an_end(tmp_path):
    """Each marker is typed NORMAL and has a name on no list, so only the template shows the end."""
    from benchmarks.ggufs import llama_cpp_source

    call = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "CALL_ME", "arguments": {}}}
    answer = {"role": "assistant", "content": "ANSWER"}
    thought = dict.fromkeys(("thinking", "reasoning_content"), "THOUGHT")
    calls = {"role": "assistant", "content": "", "tool_calls": [call, call]}
    marker, stopped = r"<[|｜][^<>\s'\"{}]+[|｜]>|<[/|]?[\w:]{3,}\|?>|\[/?[A-Z_]{3,}\]", 0
    for path in sorted(llama_cpp_source().glob("models/templates/*.jinja")):
        source, more = path.read_text(), []
        if "<|call|>" in source or "<|calls|>" in source:  # these are known by their names
            more = ["<|return|>", "<|flush|>"]
        else:
            source = re.sub(r"(?<=[<|｜_])(eo[tm]|end|turn)(?=[\w▁]*[|｜]?>)", r"x\1", source)
        types = dict.fromkeys([*re.findall(marker, source), *more], NORMAL)
        folder, file = both(tmp_path, source, types)
        assert ends(folder) == ends(file), path.name
        for last in (answer, answer | thought, calls | thought):
            variables = {"bos_token": "", "eos_token": EOS, "add_generation_prompt": False}
            try:
                template = _compile_jinja_template(source)
                text = template.render(variables, messages=[*user("QUESTION"), last]).rstrip()
            except Exception:
                continue
            if turn := re.search(r"(?s)(?=THOUGHT|ANSWER|CALL_ME).*(ANSWER|CALL_ME)", text):
                assert ends(folder).isdisjoint(re.findall(marker, turn[0])), path.name
            final = re.search(f"(?s)ANSWER.*({marker})$", text)
            # Command R always opens another turn, and Solar's model writes <|flush|> for <|end|>.
            if final and final[1] != EOS and not re.search("command-r|Solar", path.name):
                assert final[1] in ends(folder), path.name
                stopped += 1
    assert stopped > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact"])
def test_llama_cpp_ends_a_text_at_the_same_tokens(name):
    import llama_cpp

    from benchmarks.ggufs import llama_cpp_source

    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    theirs = llama_cpp.llama_model_get_vocab(peer.model)
    vocabulary = vocabulary_from_gguf(read_gguf(path))
    ids = {id for id in range(peer.n_vocab()) if llama_cpp.llama_vocab_is_eog(theirs, id)}
    assert vocabulary.end_tokens <= ids
    # It also stops at the markers for filling in code, and at a </s> that is ordinary text.
    assert {*texts(vocabulary, ids - vocabulary.end_tokens)} <= {"</s>", "<fim_pad>", "<reponame>"}
