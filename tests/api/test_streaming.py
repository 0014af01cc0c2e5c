"""Chunks add up to the text, and give out nothing that has to be taken back."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engine import watch_steps
from support.tiny import END_TURN, byte_tokenizer, chain_model, spaced_tokenizer

import forerun
from forerun._text.stop_strings import StopStrings

TEXT = "Hi😀 STOP!"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """Continues ">" with TEXT, a byte at a time, and then ends."""
    folder = tmp_path_factory.mktemp("reciter")
    with forerun.load(chain_model(folder, byte_tokenizer(folder).encode(">" + TEXT).ids)) as model:
        yield model


def texts(model, **settings):
    return [chunk.text for chunk in model.stream(">", temperature=0, **settings)]


def test_a_character_comes_whole(reciter):
    assert texts(reciter) == ["H", "i", "", "", "", "😀", *" STOP!", ""]
    result = reciter.generate(">", temperature=0)
    assert (result.text, result.tokens[-1], result.finish_reason) == (TEXT, END_TURN, "stop")


def test_a_stop_string_never_shows(reciter):
    assert texts(reciter, stop=["P!", "STO"])[6:] == [" ", "", "", ""]
    result = reciter.generate(">", temperature=0, stop="STO", max_tokens=10)
    assert (result.text, result.finish_reason) == ("Hi😀 ", "stop")
    assert reciter.tokenizer.decode(result.tokens) == "Hi😀 STO"


def test_held_text_is_released(reciter):
    assert texts(reciter, stop="STAY")[7:10] == ["", "", "STO"]
    assert texts(reciter, stop="P!?")[-3:] == ["", "", "P!"]
    assert texts(reciter, stop="STOP", max_tokens=9)[-2:] == ["", "ST"]
    assert "".join(texts(reciter, max_tokens=4)) == "Hi\ufffd"


def test_ignore_eos(reciter):
    result = reciter.generate(">", temperature=0, ignore_eos=True, max_tokens=15)
    assert (result.tokens[12], len(result.tokens), result.finish_reason) == (END_TURN, 15, "length")


@pytest.mark.parametrize("speculate", ["off", "auto", "lookahead"])
@pytest.mark.parametrize(("group", "sizes"), [(5, [1, 5, 5, 2]), (4, [1, 4, 4, 4]), (64, [1, 12])])
def test_tokens_in_groups(reciter, group, sizes, speculate):
    chunks = list(reciter.stream(">", temperature=0, accumulate_tokens=group, speculate=speculate))
    assert [len(chunk.tokens) for chunk in chunks] == sizes
    assert "".join(chunk.text for chunk in chunks) == TEXT
    assert [chunk.stats is None for chunk in chunks] == [True] * (len(sizes) - 1) + [False]
    if speculate == "off":
        stats = chunks[-1].stats
        assert (stats.generated_tokens, stats.decode_passes, stats.device_syncs) == (
            13,
            12,
            len(sizes),
        )


def test_a_token_arrives_before_the_next_is_made(tiny):
    allowed = threading.Semaphore(1)
    steps = watch_steps(tiny, lambda spans: allowed.acquire(timeout=20))
    for count, _ in enumerate(
        tiny.stream("abc", max_tokens=5, ignore_eos=True, speculate="off"), 1
    ):
        assert len(steps) <= count + 1
        allowed.release()
    assert count == 5


def test_a_leading_space_is_kept(tmp_path):
    tokenizer = spaced_tokenizer(tmp_path)
    ids = tokenizer.encode("a b é c", add_special_tokens=False).ids
    model = forerun.load(chain_model(tmp_path, ids, vocabulary=268))
    assert [chunk.text for chunk in model.stream("a", temperature=0)] == [
        " b",
        " ",
        "",
        "é",
        " c",
        "",
    ]
    assert [entry.token for entry in model.score("a", " b é c")] == ids[1:]


def test_random_bytes_read_as_the_tokenizer_reads_them(tiny):
    for seed in range(20):
        never_end = {0: -100, END_TURN: -100}  # 0 is <|endoftext|>
        result = tiny.generate("x", temperature=5, seed=seed, max_tokens=80, logit_bias=never_end)
        assert result.text == tiny.tokenizer.decode(result.tokens)


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("abé", max_size=3), min_size=1, max_size=12),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_stops_against_a_search_of_the_whole_text(pieces, stops):
    finder, shown, whole = StopStrings(stops), "", ""
    for number, piece in enumerate(pieces, 1):
        whole += piece
        shown += finder.push(piece, last=number == len(pieces))
        if found := [whole.index(stop) for stop in stops if stop in whole]:
            assert whole.startswith(finder.found, min(found))
            assert shown == whole[: min(found)]
            return
        held = whole.removeprefix(shown)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert (shown, finder.found) == (whole, None)
