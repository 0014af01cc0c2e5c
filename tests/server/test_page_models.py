"""The page and a server with several models, which take time to load and to read."""

import json
import threading

import pytest
from support.chat_page import (
    another_tab,
    ask,
    box,
    button,
    configure,
    edit,
    expect,
    expect_settings,
    expect_thread,
    last_message,
    said,
    send,
    stored,
)
from support.scripted import scripted_model
from support.server import entry_of
from support.tiny import edit_json

import forerun
from forerun._api.card import model_card
from forerun._server import limits
from forerun._server.catalogue import ModelEntry
from forerun._server.residency import Instance

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shouter(tmp_path_factory):
    """Answers in capitals, and has half the parrot's context."""
    folder = tmp_path_factory.mktemp("shouter")
    with scripted_model(folder, lambda p: last_message(p).upper(), "hermes", context=1024) as model:
        yield model


class Unloaded:
    """An entry whose loads are counted, and can be held back or failed.

    Its headers promise more room than it has once it is loaded, as they may on a GPU.
    """

    def __init__(self, name, source, load):
        self.loads, self.failure, self.may_load = 0, None, threading.Event()
        self.may_load.set()

        def counted_load():
            self.loads += 1
            assert self.may_load.wait(60)
            if self.failure:
                raise forerun.ModelError(self.failure)
            return load()

        def read_card():
            if not source:
                raise forerun.ModelError("it is not downloaded yet")
            return model_card(source, {})

        self.entry = ModelEntry(
            name=name, instance=Instance(name, counted_load, read_card), source=name
        )


@pytest.fixture
def loud(shouter):
    loud = Unloaded("acme/loud", shouter.info.source, lambda: shouter)
    yield loud
    loud.may_load.set()


@pytest.fixture
def server(restartable, parrot, loud):
    restartable.start_entries([entry_of(parrot, "acme/plain"), loud.entry])
    return restartable


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    expect(picker(page)).to_have_value("acme/plain")
    return page


def picker(page):
    return page.get_by_role("combobox", name="Model", exact=True)


def look(page):
    """Saves waiting for the page's next look at the server."""
    page.evaluate("dispatchEvent(new Event('focus'))")


def test_one_model_is_a_plain_name(visit, restartable, parrot):
    restartable.start_entries([entry_of(parrot, "acme/plain")])
    page = visit(restartable.url)
    expect(page.get_by_role("heading", level=1)).to_have_text("plain")
    expect(picker(page)).to_be_hidden()
    expect(ask(page, "one").locator(".writer")).to_have_text("plain")


def test_a_chat_changes_its_model_and_each_answer_names_its_own(page):
    ask(page, "one")
    picker(page).select_option(label="loud")
    ask(page, "two")
    assert said(page) == ["one", "one", "two"]
    expect_thread(page, ["one", "two"], ["one", "TWO"])
    expect(page.locator("#open-settings")).not_to_have_class("changed")

    picker(page).select_option("acme/plain")
    expect(picker(page).locator("option")).to_have_text(["plain", "loud (loaded)"])
    button(page, "Retry with plain").click()
    expect_thread(page, ["one", "two"])
    expect(page.locator(".writer")).to_have_text(["plain", "plain"])
    button(page, "Previous answer").click()
    page.reload()
    expect(page.locator(".writer")).to_have_text(["plain", "loud"])
    expect(picker(page)).to_have_value("acme/plain")

    edit(page, "answer", 1, "TWO, ", "Save and continue")
    expect_thread(page, ["one", "two"], ["one", "TWO, two"])
    expect(page.locator(".writer").last).to_have_text("loud, then plain")


def test_each_chat_keeps_its_model_and_a_new_one_takes_the_last_chosen(page, server):
    ask(page, "first")
    button(page, "New chat").click()
    picker(page).select_option("acme/loud")
    page.reload()
    expect(ask(page, "second").locator(".markdown")).to_have_text("SECOND")
    button(page, "first").click()
    expect(picker(page)).to_have_value("acme/plain")
    button(page, "New chat").click()
    expect(picker(page)).to_have_value("acme/loud")
    expect(picker(another_tab(page, server.url))).to_have_value("acme/loud")


def test_tabs_share_a_chats_model_but_not_that_of_a_new_chat(page, server):
    ask(page, "one")
    other, idle = another_tab(page), another_tab(page, server.url)
    expect(picker(idle)).to_have_value("acme/plain")
    picker(other).select_option("acme/loud")
    expect(picker(page)).to_have_value("acme/loud")
    ask(page, "two")
    expect(other.locator(".writer")).to_have_text(["plain", "loud"])
    expect(ask(idle, "mine").locator(".markdown")).to_have_text("mine")


def test_only_a_message_loads_a_model_and_the_page_says_so_meanwhile(page, loud):
    ask(page, "one")
    picker(page).select_option("acme/loud")
    page.reload()
    configure(page, top_k=5)
    expect(page.locator("#model-state")).to_have_text("Not loaded")
    other = another_tab(page)
    expect(picker(other)).to_have_value("acme/loud")
    assert (loud.loads, loud.entry.instance.state) == (0, "unloaded")

    loud.may_load.clear()
    send(page, "two")
    expect(page.locator(".wait")).to_have_text("Loading loud…")
    expect(page.get_by_role("status")).to_have_text("Loading loud…")
    look(other)
    expect(other.locator("#model-state")).to_have_text("Loading…")
    button(page, "Stop").click()
    expect(page.locator(".remark")).to_have_text("Stopped.")
    button(page, "Retry").click()
    loud.may_load.set()
    expect_thread(page, ["one", "two"], ["one", "TWO"])
    expect(page.locator(".facts")).to_have_text("1,024 tokens")
    assert loud.loads == 1


def test_a_failed_load_costs_no_message(page, loud):
    loud.failure = "its file is <b>cut</b> short"
    picker(page).select_option("acme/loud")
    expect(ask(page, "one")).to_contain_text("cannot be loaded: its file is <b>cut</b> short")
    expect(page.locator("#model-state")).to_have_text("Not loaded")
    picker(page).select_option("acme/plain")
    ask(page, "two")
    assert said(page) == ["one", "two"]


def test_a_model_that_cannot_chat_costs_no_message(visit, restartable, parrot, tmp_path):
    scripted_model(tmp_path, "").close()
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    with forerun.load(tmp_path) as base:
        restartable.start_entries([entry_of(base, "base"), entry_of(parrot, "plain")])
        page = visit(restartable.url)
        expect(ask(page, "one")).to_contain_text("base cannot chat. Choose another model.")
        picker(page).select_option("plain")
        ask(page, "two")
        assert said(page) == ["one", "two"]


def test_room_and_guessing_follow_the_model_even_before_it_is_loaded(page):
    texts = [letter * 120 for letter in "abc"] + ["d" * 200]
    for text in texts[:3]:
        ask(page, text)
    picker(page).select_option("acme/loud")
    configure(page, speculate="draft")  # nothing is known against it yet
    ask(page, texts[3])
    assert said(page) == [texts[2], texts[2], texts[3]]
    assert "speculate" not in page.sent[-1]
    page.click("#open-settings")
    expect(page.get_by_role("dialog")).to_contain_text("loud has no draft model")
    button(page, "Done").click()

    expect(ask(page, "e" * 1100)).to_contain_text("choose a model with a larger context")
    picker(page).select_option("acme/plain")
    expect(page.locator("#context")).to_have_text("2,048 tokens")
    edit(page, "message", 4, "e", "Send edit")
    expect(page.locator(".markdown").last).to_have_text("e")
    assert len(said(page)) == 9


def test_a_model_that_is_unloaded_as_soon_as_it_is_idle_answers(visit, restartable, tiny_folder):
    brief = Unloaded("brief", None, lambda: forerun.load(tiny_folder, threads=1))
    restartable.start_entries([brief.entry], keep=0)
    page = visit(restartable.url)
    configure(page, speculate="draft", max_tokens=3)
    expect(ask(page, "one").locator(".timeline")).to_be_visible()
    expect_settings(page, speculate="draft")


def test_a_chat_whose_model_has_gone_says_so_and_uses_no_other(page, server, parrot, shouter):
    picker(page).select_option("acme/loud")
    ask(page, "one")
    server.start_entries([entry_of(parrot, "acme/plain"), entry_of(shouter, "other/loud")])
    look(page)
    expect(page.locator("#model-note")).to_contain_text("no longer has acme/loud")
    expect(picker(page).locator(":checked")).to_have_text("acme/loud (gone)")
    expect(ask(page, "two")).to_contain_text("Choose another model")
    assert len(page.sent) == 1

    fresh = another_tab(page, server.url)
    expect(picker(fresh)).to_have_value("acme/plain")
    expect(fresh.locator("#model-note")).to_be_hidden()

    server.start_entries([entry_of(parrot, "acme/plain")])
    look(page)
    expect(page.locator("#model-note")).to_contain_text("Its only model, plain, answers")
    button(page, "Retry").click()
    expect_thread(page, ["one", "two"], ["ONE", "two"])
    expect(page.locator("#model-note")).to_be_hidden()


def test_a_chat_from_a_server_with_one_model_stays_with_it(visit, restartable, parrot, shouter):
    restartable.start_entries([entry_of(shouter, "loud")])
    page = visit(restartable.url)
    ask(page, "one")
    before = stored(page)
    assert not [key for key in before if "/setting/" in key]  # as before there was a choice
    restartable.start_entries([entry_of(parrot, "plain"), entry_of(shouter, "loud")])
    page.reload()
    expect(picker(page)).to_have_value("loud")
    assert stored(page) == before
    expect(ask(page, "two").locator(".markdown")).to_have_text("TWO")


def test_the_page_opens_while_the_server_starts(visit, restartable, loud):
    loud.may_load.clear()
    restartable.start_entries([loud.entry])
    restartable.site.service.starting = "loading acme/loud"
    page = visit(restartable.url)
    expect(page.locator("#model-note")).to_contain_text("The server is loading acme/loud.")
    send(page, "one")
    expect(page.locator(".wait")).to_have_text("Waiting for the server to start…")
    restartable.site.service.starting = None
    loud.may_load.set()
    expect_thread(page, ["one"], ["ONE"])
    expect(page.locator("#model-note")).to_be_hidden()


def test_a_long_prompt_shows_its_progress_and_a_short_one_does_not(page, gate, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.05)
    gate.counts_prefill = True
    gate.hold(page, passes=0)
    page.clock.install()
    with page.expect_response("**/chat/completions"):
        send(page, "short")
    page.wait_for_timeout(200)  # for its report to arrive
    page.clock.run_for(2000)
    expect(page.locator(".working")).to_be_visible()
    assert not page.locator(".wait").count()
    gate.open()
    expect_thread(page, ["short"])

    button(page, "New chat").click()
    configure(page, max_tokens=2, system="S")  # so that no token of the prompt is cached
    gate.allow(0)
    send(page, "x" * 1200)
    bar = page.get_by_role("progressbar", name="Reading the prompt")
    expect(bar).to_be_visible()
    first, total = (int(bar.get_attribute(name)) for name in ("value", "max"))
    gate.allow(2)
    expect(bar).to_have_attribute("value", str(first + 512))
    expect(page.locator(".wait")).to_contain_text(f"{first + 512} of {total:,} tokens")
    gate.open()
    expect(page.locator(".legend .prefill")).to_contain_text(f"{total} tokens")
    expect(bar).to_be_hidden()


@pytest.mark.parametrize(
    ("kind", "code", "is_sent_again"),
    [
        ("server_error", "model_not_loaded", True),
        ("invalid_request_error", "model_not_found", True),
        ("invalid_request_error", None, False),
    ],
)
def test_an_error_that_is_a_streams_only_event_counts_as_its_status_would(
    visit, kind, code, is_sent_again
):
    page = visit()
    event = json.dumps({"error": {"message": "No.", "type": kind, "param": None, "code": code}})
    body = f": keep-alive\n\ndata: {event}\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    expect(ask(page, "one").locator(".error")).to_have_text("No.")
    ask(page, "two")
    assert said(page) == ["one"] * is_sent_again + ["two"]


def test_the_picker_suits_a_phone_and_a_keyboard(visit, restartable, parrot, shouter):
    names = [f"acme/<i>{'Long-' * 12}{end}" for end in "AB"]
    restartable.start_entries([entry_of(parrot, names[0]), entry_of(shouter, names[1])])
    page = visit(restartable.url, viewport={"width": 320, "height": 560}, has_touch=True)
    ask(page, "one")
    picker(page).press("ArrowDown")
    expect(picker(page)).to_be_focused()
    expect(picker(page)).to_have_value(names[1])
    expect(page.get_by_role("button", name="Retry with <i>Long")).to_be_in_viewport(ratio=1)
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("node => node.scrollWidth") == 320
    for control in (picker(page), button(page, "Settings"), box(page)):
        expect(control).to_be_in_viewport(ratio=1)
    assert picker(page).bounding_box()["width"] > 200
