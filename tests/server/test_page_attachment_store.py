"""Attachments outlast reloads, edits, deletions, other tabs and a full storage."""

import json

import pytest
from compatibility.fixed_models import DATA
from support.chat_page import (
    another_tab,
    ask,
    attach,
    box,
    button,
    contents,
    expect,
    expect_chips,
    expect_picture,
    expect_thread,
    exported,
    fill_storage,
    plain_content,
    send,
    stored,
)
from support.fake_vision import file_of, noise

pytestmark = pytest.mark.slow

CAT, DOG = file_of(noise(4, 3)), file_of(noise(3, 5, 1), "JPEG")
FILES = """async action => {
  const done = request => new Promise(end => request.onsuccess = () => end(request.result));
  const database = await done(indexedDB.open("forerun"));
  const files = database.transaction("files", "readwrite").objectStore("files");
  if (action == "clear") await done(files.clear());
  const keys = await done(files.getAllKeys());
  if (action == "age") for (const key of keys)
    await done(files.put({ ...await done(files.get(key)), at: 0 }, key));
  database.close();
  return keys.length;
}"""


@pytest.fixture
def page(visit, seer_url):
    return visit(seer_url)


def expect_stored_files(page, count):
    for _ in range(600):
        if page.evaluate(FILES) == count:
            return
        page.wait_for_timeout(50)
    assert page.evaluate(FILES) == count


def limit_database(page, url, size):
    """None lifts the limit."""
    session = page.context.new_cdp_session(page)
    limit = {} if size is None else {"quotaSize": size}
    session.send("Storage.overrideQuotaForOrigin", {"origin": url, **limit})


def test_they_outlast_reloads_edits_and_retries(page):
    attach(page, {"cat.png": CAT})
    expect_chips(page, "cat.png")
    page.reload()
    box(page).fill("typed, and taken back")
    box(page).fill("")
    expect_chips(page, "cat.png")
    ask(page, "Look.")
    page.reload()
    button(page, "Retry").click()
    expect(page.get_by_label("Versions of this answer")).to_contain_text("2 / 2")
    expect_thread(page, ["Look."], ["Seen."])
    assert contents(page) == [[CAT, "Look."]]

    editor = page.locator(".editor")
    button(page, "Edit message").click()
    attach(editor, {"dog.jpg": DOG})
    button(editor, "Remove cat.png").click()
    expect_chips(editor, "dog.jpg")
    button(page, "Cancel").click()
    expect_stored_files(page, 1)
    button(page, "Undo").click()
    expect_stored_files(page, 2)
    page.reload()
    expect_chips(editor, "dog.jpg")
    button(page, "Send edit").click()
    expect(page.get_by_label("Versions of this message")).to_contain_text("2 / 2")
    expect_thread(page, ["Look."], ["Seen."])
    assert contents(page) == [[DOG, "Look."]]

    button(page, "Previous message").click()
    button(page, "Edit answer").click()
    page.get_by_label("Edited answer").fill("A cat.")
    button(page, "Save").click()
    page.reload()
    expect_thread(page, ["Look."], ["A cat."])
    assert list(map(plain_content, exported(page))) == [[CAT, "Look."], "A cat."]


def test_deleting_erases_them_and_undo_in_another_tab_brings_all_versions_back(page):
    attach(page, {"cat.png": CAT})
    ask(page, "Look.")
    button(page, "Edit message").click()
    button(page, "Remove cat.png").click()
    attach(page.locator(".editor"), {"dog.jpg": DOG})
    button(page, "Send edit").click()
    expect_thread(page, ["Look."], ["Seen."])
    page.reload()
    attach(page, {"unsent.txt": b"x"})
    expect_chips(page, "unsent.txt")

    other = another_tab(page)
    expect_chips(other, "unsent.txt")
    button(other, "Remove unsent.txt").click()
    button(other, "Delete Look.").click()
    expect(page.get_by_role("alert")).to_contain_text("deleted in another tab")
    expect_chips(page, "unsent.txt")
    expect_stored_files(page, 1)
    other.close()
    button(page, "Undo").click()
    expect_stored_files(page, 3)
    page.reload()
    assert plain_content(exported(page)[0]) == [DOG, "Look."]
    button(page, "Previous message").click()
    assert plain_content(exported(page)[0]) == [CAT, "Look."]


def test_a_picture_in_two_chats_stays_for_the_other_and_undo_needs_no_visit(page):
    for text in "one", "two":
        button(page, "New chat").click()
        attach(page, {"cat.png": CAT})
        ask(page, text)
    button(page, "Delete two").click()
    page.reload()
    expect_stored_files(page, 1)
    button(page, "Delete one").click()
    expect_stored_files(page, 0)
    button(page, "Undo").click()
    expect_stored_files(page, 1)
    page.reload()
    ask(page, "again")
    assert contents(page) == [[CAT, "one"], "Seen.", "again"]


def test_two_tabs_keep_drafts_that_differ_only_in_their_files(page):
    ask(page, "one")
    other = another_tab(page)
    expect_thread(other, ["one"], ["Seen."])
    attach(page, {"cat.png": CAT})
    expect_chips(page, "cat.png")
    attach(other, {"dog.jpg": DOG})
    expect_chips(other, "dog.jpg")
    button(other, "Show it").click()
    expect_chips(other, "cat.png")
    ask(other, "")
    assert contents(other)[-1] == [CAT]
    expect_picture(page.locator("article canvas"), CAT)
    button(page, "Show it").click()
    ask(page, "and this")
    assert contents(page)[2:] == [[CAT], "Seen.", [DOG, "and this"]]


def test_with_both_storages_full_they_outlast_a_reload_and_wait_for_space(page, seer_url):
    limit_database(page, seer_url, 1)
    fill_storage(page)
    attach(page, {"cat.png": CAT})
    expect(page.get_by_role("alert")).to_contain_text("could not be saved")
    ask(page, "Look.")
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.type) or dialog.accept())
    page.reload()
    assert questions == ["beforeunload"]
    expect(page.get_by_role("alert")).to_contain_text("attachment could not be saved")
    assert plain_content(exported(page)[0]) == [CAT, "Look."]

    limit_database(page, seer_url, None)
    other = another_tab(page)
    other.evaluate("localStorage.clear()")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.close()
    button(other, "Look.").click()
    ask(other, "more")
    assert contents(other) == [[CAT, "Look."], "Seen.", "more"]


def test_they_work_with_the_database_off(page):
    page.add_init_script(
        'Object.defineProperty(window, "indexedDB", { get() { throw new DOMException("off") } })'
    )
    page.reload()
    large = CAT.ljust(5 * 2**20)
    attach(page, {"cat.png": large})
    expect(page.get_by_role("alert")).to_contain_text("before you close or reload this tab")
    ask(page, "Look.")
    assert plain_content(exported(page)[0]) == [large, "Look."]


def test_one_that_the_browser_has_lost_is_named_and_can_be_attached_again(page):
    attach(page, {"cat.png": CAT})
    ask(page, "Look.")
    page.evaluate(FILES, "clear")
    page.reload()
    expect(page.locator("article .chip")).to_contain_text("No longer stored")
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("no longer has cat.png")
    expect(ask(page, "And?").locator(".remark")).to_have_text("The model did not get cat.png.")
    assert exported(page)[0]["content"] == "Look."
    expect(page.get_by_role("alert")).to_contain_text("The export lacks")
    attach(page, {"found.png": CAT})
    expect_picture(page.locator("article canvas"), CAT)


def test_only_old_bytes_that_no_record_names_are_cleared_away(page):
    attach(page, {"cat.png": CAT})
    ask(page, "Look.")
    attach(page, {"dog.jpg": DOG})
    expect_chips(page, "dog.jpg")
    (draft,) = (key for key in stored(page) if "/draft/" in key)
    context, url = page.context, page.url
    page.close()
    page = context.new_page()
    page.route(
        "**/blank",
        lambda route: route.fulfill(
            body='<link rel="icon" href="data:,">', content_type="text/html"
        ),
    )
    page.goto(url.partition("#")[0] + "blank")  # the same storage, and no script to see the loss
    page.evaluate("key => localStorage.removeItem(key)", draft)
    page.goto(url)
    expect_thread(page, ["Look."], ["Seen."])
    assert page.evaluate(FILES, "age") == 2
    page.reload()
    expect_stored_files(page, 1)
    assert plain_content(exported(page)[0]) == [CAT, "Look."]


def test_chats_of_the_earlier_formats_take_attachments_and_keep_their_records(page):
    answer = {"content": "Two.", "reasoning": "", "guessed": {"content": [], "reasoning": []}}
    turn = {"parent": None, "created": 1, "user": "Format 2", "answer": answer}
    records = {
        "forerun.2/c/turn/t": turn,
        "forerun.2/c/setting/system": {"value": "Be brief."},
        "forerun.2/c/draft/d": {"slot": "message", "value": "Unsent."},
    }
    old = {key: json.dumps(record | {"version": 2, "at": 1}) for key, record in records.items()}
    old |= json.loads((DATA / "page-store.json").read_bytes())
    page.evaluate("all => Object.assign(localStorage, all) && null", old)
    page.reload()
    button(page, "Format 2").click()
    attach(page, {"cat.png": CAT})
    button(page, "Send").click()
    expect_thread(page, ["Format 2", "Unsent."], ["Two.", "Seen."])
    assert contents(page) == ["Be brief.", "Format 2", "Two.", [CAT, "Unsent."]]
    button(page, "¿Qué tal? 👋").click()
    attach(page, {"dog.jpg": DOG})
    ask(page, "Look.")
    page.reload()
    expect(page.locator(".user")).to_have_text(["¿Qué tal? 👋", "Two\nlines", "Look."])
    expect(page.get_by_role("alert")).to_be_hidden()

    del old["forerun.2/c/draft/d"]
    assert stored(page).items() >= old.items()
    now = [json.loads(text) for key, text in stored(page).items() if key.startswith("forerun.2/")]
    assert {("files" in record, record["version"]) for record in now} == {(False, 2), (True, 3)}


def test_files_that_are_still_being_read_hold_back_the_message_and_a_reload(page):
    page.evaluate(
        """() => { const read = File.prototype.arrayBuffer;
          window.waiting = [];
          File.prototype.arrayBuffer = function () {
            return new Promise(go => waiting.push(go)).then(() => read.call(this)) } }"""
    )
    is_guarded = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"

    def let_one_in():
        page.wait_for_function("() => waiting.length")
        page.evaluate("waiting.shift()()")

    attach(page, {"song.bin": b"\1\2\0\0\0"})
    attach(page, {"cat.png": CAT})
    assert page.evaluate(is_guarded)
    send(page, "Look.")
    let_one_in()
    let_one_in()
    expect_chips(page, "cat.png")
    expect(page.get_by_text("song.bin is neither").first).to_be_visible()
    assert not page.sent and not page.evaluate(is_guarded)

    attach(page, {"dog.jpg": DOG})
    send(page, "Look.")
    attach(page, {"late.txt": b"late"})
    let_one_in()
    let_one_in()
    expect(page.locator(".foot")).to_be_visible()
    assert contents(page) == [[CAT, DOG, "late.txt:\n```\nlate\n```\n\nLook."]]
