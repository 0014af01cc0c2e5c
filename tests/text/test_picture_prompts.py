"""Pictures keep their places in a prompt, whatever the template makes of their parts."""

import copy
import re
from pathlib import Path

import pytest
import transformers
from support.fake_vision import FakeVision, noise, parts, png, showing
from support.tiny import CHATML, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import forerun
from forerun._models.vision.base import Markers
from forerun._text.chat import chat_prompt, with_instruction
from forerun._text.room import Room
from forerun._text.turn_starts import turn_starts
from forerun._text.vocabulary import Vocabulary

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE, TWO, THREE = (png(width, 1) for width in (1, 2, 3))
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
CALLING = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
PARTS = (
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text | trim }}"
    "{% elif PICTURES %}[<pic>]{% endif %}{% endfor %}"
)


def template(pictures="true", strings=True):
    """Like ChatML. It writes a picture's part if the condition holds, and else drops it."""
    content = PARTS.replace("PICTURES", pictures)
    if strings:
        content = "{% if m.content is string %}{{ m.content }}{% else %}" + content + "{% endif %}"
    return CHATML.replace("{{ m.content }}", content)


def vocabulary_of(source, marker="<pic>", row="<row>", row_id=None, special=()):
    """The picture's markers are added tokens, but not special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({s: id for id, s in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    tokenizer.add_tokens([marker, row])
    vocabulary = Vocabulary(tokenizer, {"bos_token": ""}, set(), {"default": source})
    vocabulary.escaped("This fills its caches.")
    vocabulary.vision = FakeVision(markers=Markers(marker, row, row_id))
    return vocabulary


def shown(source, chat, marker="<pic>", **options):
    """The prompt with each row as its picture's width, which tells the pictures apart."""
    vocabulary = vocabulary_of(source, marker)
    given = copy.deepcopy(chat)
    prompt = chat_prompt(vocabulary, given, None, {}, **options)
    assert given == chat
    pieces = [vocabulary.decode([id]) for id in prompt.ids]
    for placed in prompt.pictures:
        for slot in (slot for run in placed.runs for slot in run):
            assert pieces[slot] == "<row>"
            pieces[slot] = str(placed.picture.size[0])
    return "".join(pieces).replace("<|im_start|>", "{").replace("<|im_end|>\n", "}")


def test_the_template_gets_parts_and_has_its_way_with_them():
    chat = showing(" a ", ONE, TWO, " b", "c ")
    assert shown(template(), chat) == "{user\na[(1)][(22)]bc}{assistant\n"


@pytest.mark.parametrize(
    "pictures",
    ["true", "m.role == 'user'", "m.role == 'user' or raise_exception('no')"],
)
@pytest.mark.parametrize("strings", [True, False])
def test_a_picture_in_any_role(pictures, strings):
    chat = showing("s", ONE, role="system") + showing(TWO, "u")
    chat += showing("a", THREE, role="assistant") + showing(ONE)
    expected = "{system\ns[(1)]}{user\n[(22)]u}{assistant\na[(333)]}{user\n[(1)]}{assistant\n"
    assert shown(template(pictures, strings), chat) == expected


@pytest.mark.parametrize("source", [CHATML, template("false")])
def test_a_template_that_knows_no_pictures_loses_none(source):
    assert shown(source, showing("a", TWO, "b")) == "{user\na(22)b}{assistant\n"


def test_a_template_that_writes_only_some_pictures_loses_none():
    chat = showing("a", ONE, "b", TWO)
    assert shown(template("loop.index < 3"), chat) == "{user\na[(1)]b[(22)]}{assistant\n"


def test_a_picture_that_cannot_get_past_the_template_is_an_error():
    source = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    chat = user("Hi") + showing("<think>", ONE, "</think>Yes", role="assistant") + user("Hi")
    with pytest.raises(forerun.SettingError, match=r"leaves out picture 1 \(in message 1\)"):
        shown(source, chat)


def test_a_template_that_moves_the_system_text_keeps_the_pictures_apart():
    body = template().partition("{{ m.role }}\n")[2].partition("<|im_end|>")[0]
    source = "{% for m in messages[1:-1] + messages[:1] + messages[-1:] %}" + body + "|{% endfor %}"
    chat = showing(ONE, role="system") + showing(TWO) + showing("a", role="assistant") + user("u")
    assert shown(source, chat).replace("[", "").replace("]", "") == "(22)|a|(1)|u|"


def test_a_template_that_reads_only_parts_gets_plain_text_so():
    chat = [{"role": "system", "content": "s"}, *user("u")]
    assert shown(template(strings=False), chat) == "{system\ns}{user\nu}{assistant\n"


@pytest.mark.parametrize("strings", [True, False])
def test_joined_turns_and_folded_results(strings):
    rule = "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
    source = template(strings=strings).replace("<|im_start|>", rule + "{% endif %}<|im_start|>", 1)
    chat = showing(ONE, role="system") + showing("u", TWO) + CALLING
    chat += showing("r", THREE, "s", role="tool")
    text = shown(source, chat)
    assert text.startswith("{user\n[(1)]u[(22)]}{assistant\n<tool_call>")
    assert text.endswith("{user\n<tool_response>\nr[(333)]s\n</tool_response>}{assistant\n")


@pytest.mark.parametrize(
    ("answer", "end"),
    [(["It is"], "It is"), (["See", TWO], "See[(22)]"), ([TWO, "is "], "[(22)]is ")],
)
def test_going_on_with_an_answer(answer, end):
    chat = showing(ONE) + showing(*answer, role="assistant")
    assert shown(template(), chat, continue_final=True) == "{user\n[(1)]}{assistant\n" + end


def test_text_that_spells_a_marker_stays_text():
    vocabulary = vocabulary_of(template())
    markers = {vocabulary.tokenizer.token_to_id(text) for text in ("<pic>", "<row>")}
    for chat, rows in (showing("<pic><row>", TWO, "<row>"), 2), (user("<pic><row>"), 0):
        prompt = chat_prompt(vocabulary, chat, None, {})
        assert sum(id in markers for id in prompt.ids) == rows
        assert "<pic><row>" in vocabulary.decode(prompt.ids)


def test_runs_and_the_rows_own_id():
    vocabulary = vocabulary_of(CHATML, row_id=7)
    prompt = chat_prompt(vocabulary, showing(png(3, 2)), None, {})
    assert prompt.pictures[0].runs == (
        range(7, 10),
        range(11, 14),
    )  # after the marker and "user\n("
    assert [slot for slot, id in enumerate(prompt.ids) if id == 7][-6:] == [7, 8, 9, 11, 12, 13]


def test_turn_starts_lie_past_earlier_pictures():
    vocabulary = vocabulary_of(template(), row_id=7)
    earlier = showing(png(40, 1), "First") + showing("An answer", role="assistant")
    prompt = chat_prompt(vocabulary, earlier + showing(png(30, 1), "Second"), None, {})
    edited = chat_prompt(vocabulary, earlier + user("Edited"), None, {}).ids
    pairs = enumerate(zip(prompt.ids, edited, strict=False))
    parting = next(at for at, (one, other) in pairs if one != other)
    assert any(0 <= parting - start <= 8 for start in turn_starts(prompt))


def test_an_instruction_leaves_pictures_where_they_are():
    chat = with_instruction(showing("s", ONE, role="system") + showing(TWO, "u"), "Be brief.")
    assert chat[0]["content"] == parts("s", ONE, "\n\nBe brief.")
    assert chat[1:] == showing(TWO, "u")


def test_pictures_that_cannot_fit_are_refused_before_tokenizing(monkeypatch):
    vocabulary, room = vocabulary_of(template()), Room(100, "the context is 100", "raise context")
    monkeypatch.setattr(vocabulary, "encode_rendered", None)
    message = "2 pictures take 120 tokens and the context is 100; send fewer, lower image_max"
    with pytest.raises(forerun.ContextLengthError, match=message):
        chat_prompt(vocabulary, showing(png(60, 1), png(60, 1)), None, {}, room=room)


def test_pictures_are_counted_before_any_is_read():
    assert shown(CHATML, showing(*[ONE] * 100)).count("(1)") == 100
    with pytest.raises(forerun.SettingError, match="more than 100 pictures"):
        shown(CHATML, showing(*[b"no picture"] * 101))


def test_pictures_in_ollamas_place_are_not_lost_silently():
    with pytest.raises(forerun.SettingError, match='not in "images"'):
        shown(CHATML, [{"role": "user", "content": "Look", "images": [ONE]}])


def test_a_model_without_vision_says_what_it_lacks(tiny):
    message = r'picture 1 \(in message 0\).*no picture encoder.*mmproj.*backend="native"'
    for call in tiny.generate, tiny.tokenizer.encode_chat:
        with pytest.raises(forerun.SettingError, match=message):
            call(showing(Path("never opened.png")))


def test_smolvlms_ids_are_its_processors():
    images = [noise(300, 200), noise(90, 700), noise(64, 64)]
    chat = showing(images[0], "What is this?") + showing("Noise.", role="assistant")
    chat += showing("And these: ", images[1], images[2], "\nHow many?")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    with forerun.load(SMOLVLM) as model:
        assert model.tokenizer.encode_chat(chat) == processor(images, text)["input_ids"][0]
        spelt = "<image><fake_token_around_image><row_1_col_1><global-img>"
        markers = set(model.tokenizer.encode(spelt, False))
        assert len(markers) == 4 and not markers & {*model.tokenizer.encode_chat(user(spelt))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("Qwen3.5-4B", "<|image_pad|>"),
        ("Qwen3.5-4B", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("google-gemma-4-31B-it", "<|image|>"),
    ],
)
def test_real_templates(name, marker):
    from benchmarks.ggufs import llama_cpp_source

    source = (llama_cpp_source() / f"models/templates/{name}.jinja").read_text()
    vocabulary = vocabulary_of(source, marker)
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary.tokenizer, chat_template=source, bos_token=""
    )
    chat = showing(" a ", ONE, " b ", TWO) + showing("Yes", role="assistant") + showing(THREE, "c")
    expected = theirs.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, add_vision_id=True
    )
    for width in 1, 2, 3:
        expected = expected.replace(marker, f"({'<row>' * width})", 1)
    assert chat_prompt(vocabulary, chat, None, {"add_vision_id": True}).text == expected

    chat = showing("SYS", ONE, role="system") + user("Look") + CALLING
    chat += [showing("before", TWO, "after", role="tool")[0] | {"tool_call_id": "1"}]
    pattern = r"SYS\S*\(1\).*Look.*look.*before\S*\(22\)\S*after"
    assert re.search(pattern, shown(source, chat, marker), re.DOTALL)
