"""The page and a server that fills up, dies and comes back changed."""

import pytest
from compatibility.talker import ANSWER, write_talker
from support.chat_page import (
    ask,
    box,
    button,
    configure,
    edit,
    expect,
    expect_settings,
    expect_thread,
    exported,
    parrot_model,
    said,
    send,
)
from support.command import forerun_command
from support.engine import page_bytes_of
from support.server import serve_command
from support.tiny import edit_json

import forerun
from forerun._server import limits

pytestmark = pytest.mark.slow


@pytest.fixture
def page(visit, restartable):
    page = visit(restartable.url)
    expect(page.locator("#context")).to_have_text("2,048 tokens")
    return page


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with parrot_model(tmp_path_factory.mktemp("small", numbered=False), context=1024) as model:
        yield model


def test_a_message_sent_while_the_server_is_down_reaches_the_model_later(page, restartable, parrot):
    restartable.kill()
    expect(ask(page, "one")).to_contain_text("cannot be reached")
    expect(page.locator("#context")).to_have_text("Offline")
    restartable.start(parrot)
    page.route("**/chat/completions", lambda route: route.fulfill(body=""), times=1)
    expect(ask(page, "two")).to_contain_text("connection was lost")
    ask(page, "three")
    assert said(page) == ["one", "two", "three"]
    expect(page.locator(".error:visible", has_text=" ")).to_have_count(0)


@pytest.mark.parametrize(("length", "fits"), [(1600, True), (3000, False), (20_000, False)])
def test_a_long_message_from_an_outage_goes_with_the_next_or_is_left_out(
    page, restartable, parrot, monkeypatch, length, fits
):
    monkeypatch.setattr(limits, "BODY_BYTES", 10_000)  # the longest cannot even be counted
    ask(page, "hello")
    restartable.kill()
    ask(page, "d" * length)
    restartable.start(parrot)
    ask(page, "sum up")
    if fits:
        assert said(page) == ["d" * length, "sum up"]
        return
    ask(page, "on")
    assert said(page) == ["hello", "hello", "sum up", "sum up", "on"]
    expect(page.locator(".answer").nth(1)).to_contain_text("Left out")
    expect(page.locator(".dropped")).to_have_count(0)


def test_a_retry_that_gives_nothing_stays_on_its_version(page, restartable, parrot):
    ask(page, "one")
    ask(page, "two")
    button(page, "Answer again").click()
    expect_thread(page, ["one"])
    button(page, "Previous answer").click()
    restartable.kill()
    button(page, "Answer again").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect_thread(page, ["one", "two"])
    restartable.start(parrot)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_retry_after_an_outage_leaves_no_trace_of_it(page, restartable, parrot):
    restartable.kill()
    ask(page, "one")
    restartable.start(parrot)
    button(page, "Retry").click()
    expect_thread(page, ["one"])
    expect(page.locator(".remark, .versions")).to_have_count(0)


@pytest.mark.parametrize("tokens", [0, 3])
def test_the_good_answer_outlasts_a_retry_in_which_the_server_dies(page, restartable, gate, tokens):
    ask(page, "abcdefghij")
    gate.hold(page, passes=tokens)
    with page.expect_request("**/chat/completions"):
        button(page, "Retry").click()
    expect(page.locator(".markdown")).to_have_text("abc"[:tokens])
    restartable.kill()
    if tokens:
        expect(page.locator(".answer")).to_contain_text("abcThe connection was lost")
        button(page, "Previous answer").click()
    else:
        expect(page.get_by_role("alert")).to_be_visible()
    expect_thread(page, ["abcdefghij"])
    expect(page.locator(".timeline")).to_be_visible()


@pytest.mark.parametrize("max_tokens", [None, 100, 900])
def test_room_is_kept_as_in_the_terminal(visit, tmp_path, max_tokens):
    """The same chat in both, with max_tokens as a flag of both commands."""
    flags = ["--max-tokens", max_tokens] if max_tokens else []
    lengths = [150, 90, 200, 120, 160, 300, 40, 420, 30]
    texts = [letter * length for letter, length in zip("abcdefghi", lengths, strict=True)]
    talker = write_talker(tmp_path)
    edit_json(talker / "config.json", max_position_embeddings=1024)
    lines = "".join(f"{text}\n" for text in texts)
    done = forerun_command("chat", "-m", talker, *flags, input=lines.encode())
    expected, dropped = [], 0
    for line in done.stderr.splitlines():
        if "dropped the oldest" in line:
            dropped += int(line.partition("dropped the oldest ")[2].split()[0])
        elif "seed" in line:
            expected.append(dropped)
    assert len(expected) == len(texts) and len(set(expected)) > 2

    with serve_command(talker, *flags) as site:
        page = visit(site.url)
        for text in texts:
            ask(page, text)
    assert [texts.index(body["messages"][0]["content"]) for body in page.sent] == expected
    expect_thread(page, texts, [ANSWER] * len(texts))
    expect(page.locator(".dropped")).to_contain_text(f"{dropped} turns above")
    expect(page.locator(".dropped + article .user")).to_have_text(texts[dropped])


def test_the_page_follows_another_model_and_context(page, restartable, parrot, small):
    configure(page, system="S")
    texts = [letter * 120 for letter in "abc"] + ["d" * 200]
    for text in texts[:3]:
        ask(page, text)
    restartable.start(small)
    expect(page.locator("h1")).to_have_text("small")
    expect(page.locator("#context")).to_have_text("1,024 tokens")
    ask(page, texts[3])
    expect_thread(page, texts)
    assert said(page) == ["S", texts[2], texts[2], texts[3]]
    expect(page.locator(".dropped")).to_contain_text("2 turns above")
    expect(page.locator(".summary").first).to_contain_text("parrot")
    assert len(exported(page)) == 9

    restartable.start(parrot)
    ask(page, "e")
    assert len(said(page)) == 10
    expect(page.locator(".dropped")).to_have_count(0)


def test_a_cut_answer_names_what_cut_it(page):
    expect(ask(page, "a" * 1500)).to_contain_text("Cut short: the context is full.")
    configure(page, max_tokens=2)
    expect(ask(page, "abc")).to_contain_text("Cut short by the token limit.")


def test_a_cache_smaller_than_the_context_is_the_limit(page, restartable, parrot, tmp_path):
    with parrot_model(tmp_path, context=2048, cache_bytes=8 * page_bytes_of(parrot)) as model:
        with pytest.raises(forerun.ContextLengthError) as refusal:
            model.generate("a" * 2000)
        room = refusal.value.context
        restartable.start(model)
        expect(ask(page, "a" * 2000)).to_contain_text("--cache-bytes")
        assert room < 2000
        expect(page.locator("#context")).to_have_text(f"{room:,} tokens")
        restartable.kill()


def test_a_message_that_is_too_long_can_be_edited_or_left_out(page):
    ask(page, "one")
    expect(ask(page, "d" * 3000)).to_contain_text("--context")
    expect(page.locator(".dropped")).to_have_count(0)
    ask(page, "two")
    assert said(page) == ["one", "one", "two"]
    expect(page.locator(".answer").nth(1)).to_contain_text("Left out")
    edit(page, "message", 1, "short", "Send edit")
    expect_thread(page, ["one", "short"])


def test_a_long_system_prompt_is_blamed_and_costs_nothing_once_it_is_gone(page):
    ask(page, "one")
    configure(page, system="s" * 1600)
    ask(page, "two")
    assert said(page) == ["s" * 1600, "two"]
    configure(page, system="s" * 2500)
    expect(ask(page, "three")).to_contain_text("The system prompt is too long")
    configure(page, system="")
    ask(page, "four")
    assert said(page) == ["one", "one", "two", "two", "three", "four"]


def test_an_answer_that_fills_the_context_cannot_go_on(page):
    ask(page, "one")
    edit(page, "answer", 0, "a" * 2500, "Save")
    edit(page, "answer", 0, "a" * 2500, "Save and continue")
    expect(page.get_by_role("alert")).to_contain_text("This answer is too long")
    expect(page.locator(".versions")).to_contain_text("2 / 2")


def test_a_stopped_answer_names_its_model(page, restartable, gate, small):
    gate.hold(page, passes=3)
    send(page, "abcdef")
    expect(page.locator(".markdown")).to_have_text("abc")
    button(page, "Stop").click()
    gate.open()
    restartable.start(small)
    expect(page.locator(".summary")).to_contain_text("parrot")


def test_a_way_of_guessing_that_the_server_lost_is_kept_and_not_sent(
    visit, restartable, parrot, tiny_folder
):
    with forerun.load(tiny_folder, draft_model=tiny_folder) as model:
        restartable.start(model)
        page = visit(restartable.url)
        configure(page, speculate="draft", max_tokens=3)
        ask(page, "one")
        restartable.start(parrot)
    expect(ask(page, "two").locator(".markdown")).to_have_text("two")
    assert [body.get("speculate") for body in page.sent] == ["draft", None]
    expect_settings(page, speculate="draft")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_key_is_asked_for_once_and_again_when_it_changes(visit, restartable, parrot):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    restartable.start(parrot, key="right")
    page = visit(restartable.url)
    enter("wrong")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    enter("right")
    expect(page.locator("h1")).not_to_be_empty()
    page.reload()
    ask(page, "one")
    assert "right" not in page.evaluate("JSON.stringify(localStorage)")

    box(page).fill("typing")
    restartable.start(parrot, key="other")
    expect(button(page, "Enter key")).to_be_visible()
    expect(box(page)).to_be_focused()
    send(page, "two")
    button(page, "Cancel").click()
    expect(page.locator(".answer").last).to_contain_text("needs its API key")
    button(page, "Retry").click()
    enter("other")
    expect_thread(page, ["one", "two"])
    expect(page.get_by_role("alert")).to_be_hidden()
