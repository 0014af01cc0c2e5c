"""The page's store: its formats, a tab of the first release, and a browser with no space."""

import json

import pytest
from compatibility.fixed_models import DATA
from support.chat_page import (
    another_tab,
    ask,
    box,
    button,
    configure,
    expect,
    expect_settings,
    expect_thread,
    fill_storage,
    said,
    send,
    stored,
)

pytestmark = pytest.mark.slow

# As the first release stores it. Every later one must open it.
STORED = """{"version": 1, "id": "old", "updated": 1700000000000, "system": "Be brief.",
"settings": {"temperature": 0}, "dropped": 0, "turns": [{"user": "Count.", "answer": {
"content": "One, **two**.", "reasoning": "", "guessed": {"content": [[7, 10]], "reasoning": []},
"finish": "stop", "seed": 3, "timings": {"queue_ms": 100, "prefill_ms": 300, "decode_ms": 1600,
"ttft_ms": 400, "total_ms": 2000, "prompt_tokens": 9, "cached_tokens": 0, "generated_tokens": 5,
"decode_tps": 2.5, "drafted_tokens": 2, "accepted_tokens": 1}}}]}"""


def put(page, items):
    page.evaluate("all => Object.assign(localStorage, all) && null", items)


def old_tab(page, url):
    """A tab that runs the first release's page."""
    tab = page.context.new_page()
    for path in (DATA / "page").iterdir():
        address = f"{url}/" if path.name == "index.html" else f"{url}/page/{path.name}"
        tab.route(address, lambda route, _, path=path: route.fulfill(path=path))
    tab.goto(url)
    return tab


def test_the_first_stored_format_opens_and_what_is_unreadable_is_left_alone(page):
    unreadable = {
        "forerun.chat.new": '{"version": 99}',
        "forerun.chat.cut": STORED[:50],
        "forerun.chat.odd": STORED.replace('"old"', '"odd"').replace('"Count."', "null"),
        "forerun.2/old/turn/cut": '{"version": 2, "user": "',
        "forerun.2/old/turn/odd": '{"version": 2, "user": "a", "answer": 1}',
        "forerun.2/old/draft/odd": "[]",
        "forerun.3/old/turn/new": '{"version": 3}',
        "forerun.preferences": '{"version": 2}',
    }
    put(page, {"forerun.chat.old": STORED, **unreadable})
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("kept, but not shown")
    button(page, "Count.").click()
    expect(page.locator("strong .guessed")).to_have_text("two")
    expect(page.locator(".legend b")).to_have_text(["100 ms", "300 ms", "1.60 s"])
    queue, prefill, decode = (part.bounding_box()["width"] for part in page.locator(".bar *").all())
    assert (prefill / queue, decode / queue) == pytest.approx((3, 16), rel=0.02)
    ask(page, "more")
    page.get_by_label("Theme").select_option("dark")
    assert said(page) == ["Be brief.", "Count.", "One, **two**.", "more"]
    assert stored(page).items() >= {"forerun.chat.old": STORED, **unreadable}.items()

    button(page, "Delete Count.").click()
    page.reload()
    expect(page.locator("#chats .open")).to_have_count(0)
    assert stored(page).items() >= unreadable.items()
    assert "forerun.chat.old" not in stored(page)


def test_a_damaged_turn_costs_only_itself(page):
    for text in ("one", "two", "three"):
        ask(page, text)
    (key,) = (key for key, text in stored(page).items() if '"two"' in text)
    put(page, {key: "{"})
    page.reload()
    expect_thread(page, ["three"])
    button(page, "Previous message").click()
    expect_thread(page, ["one"])


def test_a_tab_of_the_first_release_adds_to_a_chat_and_destroys_nothing(page, url):
    old = old_tab(page, url)
    configure(old, system="S")
    ask(old, "abcdef")
    button(page, "abcdef").click()
    ask(page, "new")
    assert said(page) == ["S", "abcdef", "abcdef", "new"]

    configure(old, max_tokens=3)
    button(old, "Retry").click()
    expect_thread(old, ["abcdef"], ["abc"])
    ask(old, "old")
    expect_thread(page, ["abcdef", "new"])
    button(page, "Next answer").click()
    expect_thread(page, ["abcdef", "old"], ["abc", "old"])

    old.reload()
    expect(old.get_by_role("alert")).to_be_hidden()
    button(old, "Delete abcdef").click()
    expect_thread(page, ["abcdef", "new"])
    page.reload()
    expect_thread(page, ["abcdef", "new"])
    expect_settings(page, system="S")


def test_a_tab_of_the_first_release_cannot_bring_a_deleted_chat_back(page, url, gate):
    old = old_tab(page, url)
    gate.hold(old, passes=3)
    send(old, "abcdef")
    button(page, "Delete abcdef").click()
    gate.open()
    expect_thread(old, ["abcdef"])
    ask(page, "other")
    page.reload()
    expect(page.locator("#chats .open")).to_have_text(["other"])


def test_an_old_chat_goes_on_in_a_store_with_no_space_for_a_copy(page):
    chat = json.loads(STORED)
    chat["turns"][0]["answer"]["reasoning"] = "hmm " * 100_000
    put(page, {"forerun.chat.old": json.dumps(chat), "spare": "x" * 20_000})
    fill_storage(page)
    page.evaluate("localStorage.removeItem('spare')")
    page.reload()
    button(page, "Count.").click()
    other = another_tab(page)
    ask(page, "more")
    expect_thread(other, ["Count.", "more"], ["One, two.", "more"])
    later = another_tab(page)
    expect_thread(later, ["Count.", "more"], ["One, two.", "more"])
    assert later.locator(".reasoning div").first.text_content() == "hmm " * 100_000
    for tab in (page, other, later):
        expect(tab.get_by_role("alert")).to_be_hidden()


def test_what_does_not_fit_outlasts_a_reload_and_is_stored_once_there_is_space(page):
    chat = json.loads(STORED) | {"system": "long " * 2000}
    put(page, {"forerun.chat.old": json.dumps(chat)})
    fill_storage(page)
    page.reload()
    configure(page, system="S")
    ask(page, "hello")
    box(page).fill("unsent")
    expect(page.get_by_role("alert")).to_contain_text("could not be saved")
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.type) or dialog.accept())
    page.reload()
    assert questions == ["beforeunload"]
    expect_thread(page, ["hello"])
    expect(page.get_by_role("alert")).to_contain_text("could not be saved")

    other = another_tab(page)
    expect(other.locator("#chats .open")).to_have_text(["Count."])
    button(other, "Delete Count.").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    button(other, "hello").click()
    expect_thread(other, ["hello"])
    expect(box(other)).to_have_value("unsent")
    expect_settings(other, system="S")


def test_the_page_works_with_storage_off(page):
    page.add_init_script(
        """for (const name of ["localStorage", "sessionStorage"])
          Object.defineProperty(window, name, { get() { throw new DOMException("off") } })"""
    )
    page.reload()
    configure(page, system="S")
    ask(page, "one")
    ask(page, "two")
    assert said(page) == ["S", "one", "one", "two"]
    expect(page.get_by_role("alert")).to_contain_text("full or off")
