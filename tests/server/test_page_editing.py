"""Drafts, settings, edits and versions."""

from pathlib import Path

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
    exported,
    said,
    send,
)

pytestmark = pytest.mark.slow


def test_drafts_and_a_new_chats_settings_outlast_reloads_other_chats_and_the_tab(page, url):
    configure(page, system="Old.", top_k=3)
    ask(page, "first")
    box(page).fill("for the first\n<b>chat</b>")
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    box(page).fill("for a new one")
    page.click("#open-settings")
    page.fill("[name=system]", "New.")
    page.reload()  # with the dialog open

    def check(tab):
        expect(box(tab)).to_have_value("for a new one")
        button(tab, "first").click()
        tab.reload()
        expect(box(tab)).to_have_value("for the first\n<b>chat</b>")
        expect_settings(tab, system="Old.")
        button(tab, "New chat").click()
        expect(box(tab)).to_have_value("for a new one")
        expect_settings(tab, system="New.", top_k=3)

    check(page)
    page.close()
    later = another_tab(page, url)
    check(later)
    button(later, "Send").click()
    expect_thread(later, ["for a new one"])
    assert said(later) == ["New.", "for a new one"]

    # They went with the chat that they began.
    button(later, "first").click()
    button(later, "New chat").click()
    later.reload()
    expect(box(later)).to_have_value("")
    expect_settings(later, system="Old.")


@pytest.mark.parametrize("noun", ["message", "answer"])
def test_an_open_edit_outlasts_reloads_other_chats_and_a_slip_of_esc(page, noun):
    ask(page, "one")
    edit(page, noun, 0, "half done")
    button(page, "New chat").click()
    button(page, "one").click()
    page.reload()
    expect(page.get_by_label(f"Edited {noun}")).to_have_value("half done")
    later = another_tab(page)
    page.close()
    later.get_by_label(f"Edited {noun}").press("Escape")
    expect_thread(later, ["one"])
    button(later, "Undo").click()
    expect(later.get_by_label(f"Edited {noun}")).to_have_value("half done")


def test_an_edited_message_starts_a_branch_and_every_version_stays(page):
    for text in ("one", "two", "three"):
        ask(page, text)
    box(page).fill("unsent")
    edit(page, "message", 1, " ", "Send edit")
    expect(page.locator(".editor textarea:invalid")).to_be_visible()
    page.get_by_label("Edited message").fill("<i>2</i>")
    button(page, "Send edit").click()
    expect_thread(page, ["one", "<i>2</i>"])
    assert said(page) == ["one", "one", "<i>2</i>"]
    expect(box(page)).to_have_value("unsent")
    ask(page, "3")
    edit(page, "message", 0, "1", "Send edit")
    expect_thread(page, ["1"])

    button(page, "Previous message").click()
    expect_thread(page, ["one", "<i>2</i>", "3"])
    button(page, "Previous message").nth(1).click()
    page.reload()
    for tab in (page, another_tab(page)):
        expect_thread(tab, ["one", "two", "three"])
    texts = [message["content"] for message in exported(page)]
    assert texts == ["one", "one", "two", "two", "three", "three"]
    button(page, "Next message").first.click()
    button(page, "Previous message").click()
    expect_thread(page, ["one", "two", "three"])  # as it was left, though not the newest
    ask(page, "four")
    assert said(page) == [*texts, "four"]


def test_an_edited_answer_is_what_the_model_sees_next(page):
    for text in ("one", "two"):
        ask(page, text)
    edit(page, "answer", 0, "**mine**", "Save")
    expect_thread(page, ["one"], ["mine"])
    expect(page.locator(".remark")).to_have_text("Edited.")
    expect(page.locator(".timeline")).to_have_count(0)
    ask(page, "next")
    assert said(page) == ["one", "**mine**", "next"]
    button(page, "Previous answer").click()
    expect_thread(page, ["one", "two"])
    button(page, "Answer again").click()
    expect_thread(page, ["one"])
    expect(page.locator(".versions")).to_contain_text("3 / 3")


def test_a_real_model_goes_on_from_an_edited_answer(visit, restartable, smollm2):
    question, start = "Count from one to six in words.", "one, two, three,"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": start}]
    rest = smollm2.generate(messages, continue_final_message=True, temperature=0, max_tokens=4).text
    assert "four" in rest
    restartable.start(smollm2)
    page = visit(restartable.url)
    configure(page, temperature=0, max_tokens=4)
    ask(page, question)
    edit(page, "answer", 0, start, "Save and continue")
    expect_thread(page, [question], [start + rest])


def test_stop_keeps_the_answer_so_far_and_so_does_retry(page, gate):
    gate.hold(page, passes=5)
    send(page, "abcdefghij")
    expect(page.locator(".markdown")).to_have_text("abcde")
    page.keyboard.press("Escape")
    expect(page.locator(".answer")).to_contain_text("abcdeStopped")
    gate.open()
    button(page, "Retry").dblclick()
    expect_thread(page, ["abcdefghij"])
    assert [len(body["messages"]) for body in page.sent] == [1, 1]
    button(page, "Previous answer").click()
    expect_thread(page, ["abcdefghij"], ["abcde"])


def test_an_edit_sent_during_an_answer_stops_it_and_keeps_it(page, gate):
    gate.hold(page, passes=5)
    send(page, "abcdefghij")
    expect(page.locator(".markdown")).to_have_text("abcde")
    edit(page, "message", 0, "better", "Send edit")
    expect(button(page, "Stop")).to_be_visible()
    gate.open()
    expect_thread(page, ["better"])
    button(page, "Previous message").click()
    expect_thread(page, ["abcdefghij"], ["abcde"])


def test_editing_and_versions_work_by_keyboard_and_are_announced(page):
    ask(page, "one")
    for _ in range(5):  # Attach, Retry, Edit, Copy, and the message's Edit
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("textbox", name="Edited message")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Edit message")).to_be_focused()
    for key in ("Enter", "End", "s", "Enter"):
        page.keyboard.press(key)
    expect_thread(page, ["ones"])
    expect(box(page)).to_be_focused()
    for key in [*["Shift+Tab"] * 7, "Enter", "Enter"]:
        page.keyboard.press(key)
    expect_thread(page, ["one"])
    expect(page.get_by_role("status")).to_have_text("Showing message 1 of 2.")
    previous = button(
        page.get_by_role("group", name="Versions of this message"), "Previous message"
    )
    expect(previous).to_be_focused()
    expect(previous).to_be_disabled()


@pytest.mark.parametrize("locale", ["en-US", "de-DE"])
def test_a_decimal_comma_is_a_decimal_point(visit, locale):
    page = visit(locale=locale)
    page.click("#open-settings")
    typed = {"temperature": "0,7", "top_p": ",9", "min_p": "0.05", "presence_penalty": " −1,5"}
    for name, text in (typed | {"top_k": "٤٠", "seed": "１２"}).items():
        page.locator(f"[name={name}]").press_sequentially(text)
    page.get_by_role("spinbutton", name="Seed").press("ArrowUp")
    button(page, "Done").click()
    ask(page, "a")
    numbers = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "presence_penalty": -1.5}
    assert page.sent[0].items() >= (numbers | {"top_k": 40, "seed": 13}).items()


def test_a_setting_that_the_server_would_refuse_is_caught_in_the_dialog(page, parrot):
    configure(page, seed=7)
    page.click("#open-settings")
    dialog = page.get_by_role("dialog")
    for name, text, complaint in [
        ("top_p", "2", "from 0 to 1"),
        ("temperature", "1e7", "from 0 to 1000000"),
        ("temperature", "1,2,3", "a number"),
        ("temperature", "warm", "a number"),
        ("repetition_penalty", "0", "from 0.000001"),
        ("max_tokens", "1,000", "whole number"),
        ("top_k", "-1", "from 0 up"),
        ("seed", "9007199254740993", "15 digits"),
        ("speculate", "draft", "--draft-model"),
    ]:
        field = page.locator(f"[name={name}]")
        put = field.select_option if name == "speculate" else field.fill
        put(text)
        button(page, "Done").click()
        expect(dialog.locator("label", has=field)).to_contain_text(complaint)
        put("")
    page.locator("[name=seed]").press_sequentially("1.5")
    page.keyboard.press("Enter")
    expect(dialog.locator("[name=seed]")).to_have_attribute("aria-invalid", "true")
    page.reload()
    ask(page, "a")
    fixed = {"model": Path(parrot.info.source).name, "stream": True, "return_progress": True}
    assert page.sent == [{"seed": 7, "messages": [{"role": "user", "content": "a"}], **fixed}]


def test_clearing_the_settings_can_be_undone(page):
    configure(page, system="A long brief.", top_k=3)
    page.click("#open-settings")
    button(page, "Clear all").click()
    expect(page.locator("[name=system]")).to_have_value("")
    page.fill("[name=top_k]", "7")
    button(page, "Undo clearing").click()
    button(page, "Done").click()
    ask(page, "one")
    assert (said(page), page.sent[-1]["top_k"]) == (["A long brief.", "one"], 7)
