"""Several tabs of the page on one store, and deleting."""

import pytest
from support.chat_page import (
    another_tab,
    ask,
    box,
    button,
    configure,
    expect,
    expect_settings,
    expect_thread,
    said,
    send,
    stored,
)

pytestmark = pytest.mark.slow

ESSAY = "An essay of some length, which takes a while."


@pytest.mark.parametrize("question", ["Why?", "Why, oh why? " * 8 + "Tell me."])
def test_two_tabs_stream_in_one_chat_whichever_ends_last(page, gate, question):
    ask(page, "start")
    other = another_tab(page)
    gate.hold(page, passes=8)
    send(page, ESSAY)
    expect(other.locator(".markdown").last).to_have_text("An essay")
    expect(other.get_by_text("Being written in another tab")).to_be_visible()
    with other.expect_request("**/chat/completions"):
        send(other, question)
    assert said(other) == ["start", "start", ESSAY, "An essay", question]
    gate.open()
    for tab in (page, other):
        expect_thread(tab, ["start", ESSAY, question])
    page.reload()
    expect_thread(page, ["start", ESSAY, question])


def test_turns_written_in_the_same_instant_are_both_kept(visit):
    """Two browsers that never hear of each other write, and then their stores are laid together."""
    first = visit()
    ask(first, "start")
    second = visit()
    lay = "all => Object.assign(localStorage, all) && null"
    second.evaluate(lay, stored(first))
    second.reload()
    button(second, "start").click()
    ask(first, "left")
    ask(second, "right")
    first.evaluate(lay, stored(second))
    first.reload()
    expect_thread(first, ["start", "left"])
    button(first, "Next message").click()
    expect_thread(first, ["start", "right"])


def test_a_retry_in_another_tab_does_not_change_what_this_one_replies_to(page):
    ask(page, "abcdef")
    other = another_tab(page)
    configure(other, max_tokens=3)
    button(other, "Retry").click()
    expect_thread(other, ["abcdef"], ["abc"])
    expect(page.locator(".versions")).to_contain_text("1 / 2")
    button(page, "New chat").click()
    button(page, "abcdef").click()
    ask(page, "on")
    assert said(page) == ["abcdef", "abcdef", "on"]


@pytest.mark.parametrize("undoer", ["deleter", "writer"])
def test_a_chat_deleted_while_another_tab_streams_stays_deleted_until_undo(page, gate, undoer):
    ask(page, "start")
    other = another_tab(page)
    gate.hold(page, passes=8)
    send(page, ESSAY)
    box(page).fill("half a thought")
    expect(page.locator(".markdown").last).to_have_text("An essay")
    button(other, "Delete start").click()
    expect(page.get_by_role("alert")).to_contain_text("deleted in another tab")
    expect(box(page)).to_have_value("half a thought")
    gate.open()
    ask(page, "elsewhere")
    for tab in (page, other):
        expect(tab.locator("#chats .open")).to_have_text(["elsewhere"])
    assert not [text for text in stored(page).values() if "essay" in text or "start" in text]

    button(other if undoer == "deleter" else page, "Undo").click()
    third = another_tab(page)
    button(third, "start").click()
    expect_thread(third, ["start", ESSAY], ["start", "An essay"])
    expect(box(third)).to_have_value("half a thought")
    expect_settings(third, speculate="off")
    for tab in (page, other):
        expect(tab.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("way", ["double click", "double tap", "held key"])
def test_one_gesture_deletes_one_chat(visit, way):
    page = visit(has_touch=way == "double tap")
    for text in ("one", "two", "three"):
        button(page, "New chat").click()
        ask(page, text)
    box(page).fill("unsent")
    cross = button(page, "Delete two")
    if way == "double click":
        cross.dblclick()
    elif way == "double tap":  # as a browser that does not count taps reports it
        cross.evaluate(
            """cross => {
              const { x, y } = cross.getBoundingClientRect();
              const tap = { clientX: x + 5, clientY: y + 5, pointerType: "touch", bubbles: true };
              const taps = [new PointerEvent("click", tap), new PointerEvent("click", tap)];
              for (const one of taps) document.elementFromPoint(x + 5, y + 5).dispatchEvent(one);
            }"""
        )
    else:
        cross.focus()
        for _ in range(3):
            page.keyboard.down("Enter")
    expect(page.locator("#chats .open")).to_have_text(["three", "one"])
    expect(box(page)).to_have_value("unsent")


def test_undo_brings_back_each_deleted_chat(page):
    for text in ("one", "two"):
        button(page, "New chat").click()
        ask(page, text)
    other = another_tab(page)
    for text in ("one", "two"):
        button(page, f"Delete {text}").click()
    expect(other.locator("#chats .open")).to_have_count(0)
    button(page, "Undo").dblclick()
    expect(page.locator("#chats .open")).to_have_text(["two"])
    button(page, "Undo").click()
    expect(other.locator("#chats .open")).to_have_text(["two", "one"])
    expect_thread(page, ["one"])


def test_settings_changed_in_two_tabs_are_all_kept(page):
    ask(page, "start")
    other = another_tab(page)
    page.click("#open-settings")
    page.fill("[name=top_k]", "5")
    configure(other, system="Be kind.")
    other.get_by_label("Theme").select_option("dark")
    expect(page.locator("[name=system]")).to_have_value("Be kind.")
    button(page, "Done").click()
    page.get_by_role("switch").check()
    expect(other.get_by_role("switch")).to_be_checked()
    other.reload()
    expect_settings(other, top_k=5, system="Be kind.")
    expect(other.get_by_label("Theme")).to_have_value("dark")


def test_each_tab_keeps_its_own_draft_of_one_chat(page):
    ask(page, "start")
    box(page).fill("mine")
    other = another_tab(page)
    expect(box(other)).to_have_value("mine")
    box(other).fill("theirs")
    expect(button(other, "Show it")).to_be_visible()
    for tab, text in ((page, "mine"), (other, "theirs")):
        tab.reload()
        expect(box(tab)).to_have_value(text)

    third = another_tab(page)
    page.close()
    other.close()
    texts = {box(third).input_value()}
    button(third, "Show it").click()
    assert texts | {box(third).input_value()} == {"mine", "theirs"}


@pytest.mark.parametrize("holder", ["reopened", "away"])
def test_another_tab_cannot_erase_what_this_one_shows(page, url, holder):
    configure(page, system="Pirate.")
    box(page).fill("mine")
    if holder == "reopened":
        first, page = page, another_tab(page)
        first.close()
        expect(box(page)).to_have_value("mine")
    else:
        page.goto("about:blank")
    other = another_tab(page, url)
    configure(other, system="")
    ask(other, "theirs")
    assert said(other) == ["theirs"]
    if holder == "away":
        page.go_back()
    expect(page.locator("#chats .open")).to_have_text(["theirs"])
    page.reload()
    expect(box(page)).to_have_value("mine")
    ask(page, "mine")
    assert said(page) == ["Pirate.", "mine"]


def test_a_discarded_draft_does_not_come_back_from_a_tab_that_shows_it(page):
    ask(page, "start")
    box(page).fill("never mind")
    other = another_tab(page)
    expect(box(other)).to_have_value("never mind")
    box(page).fill("")
    configure(page, top_k=5)
    expect_settings(other, top_k=5)  # so it has heard
    expect(box(other)).to_have_value("never mind")
    page.reload()
    expect_thread(page, ["start"])
    expect(box(page)).to_have_value("")


def test_an_idle_tab_does_not_set_the_new_chats_of_another(page, url):
    configure(page, system="Mine.")
    ask(page, "start")
    idle = another_tab(page, url)
    configure(idle, system="Pirate.")
    for text in ("one", "two"):
        button(page, "New chat").click()
        ask(page, text)
        assert said(page) == ["Mine.", text]
    expect_settings(idle, system="Pirate.")


def test_a_draft_that_another_tab_sends_is_gone_from_both(page):
    ask(page, "start")
    box(page).fill("shared")
    other = another_tab(page)
    expect(box(other)).to_have_value("shared")
    button(other, "Send").click()
    expect_thread(page, ["start", "shared"])
    expect(box(page)).to_have_value("")


def test_two_new_chats_keep_their_own_system_prompts(page):
    configure(page, system="Pirate.")
    other = another_tab(page)
    configure(other, system="Poet.")
    ask(other, "b")
    ask(page, "a")
    assert (said(page), said(other)) == (["Pirate.", "a"], ["Poet.", "b"])


@pytest.mark.parametrize("ending", ["reload", "close", "crash"])
def test_an_answer_outlasts_its_tab(page, gate, ending):
    gate.hold(page, passes=8)
    send(page, ESSAY)
    expect(page.locator(".markdown")).to_have_text("An essay")
    other = another_tab(page)
    expect(other.locator(".markdown")).to_have_text("An essay")
    if ending == "crash":  # a tab whose scripts never run again
        page.context.new_cdp_session(page).send(
            "Emulation.setScriptExecutionDisabled", {"value": True}
        )
    else:
        getattr(page, ending)()
    for tab in [other, page] if ending == "reload" else [other]:
        expect_thread(tab, [ESSAY], ["An essay"])
        expect(tab.locator(".remark")).to_have_text("Stopped.")
