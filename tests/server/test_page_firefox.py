"""The page's main flow in Firefox."""

import contextlib
import json

import pytest
from compatibility.fixed_models import DATA
from support.engine import wait_until
from support.fake_vision import noise
from support.firefox import firefox
from support.server import entry_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.telnetlib. is deprecated")]


class Tab:
    def __init__(self, session, url):
        self._session, self._handle = session, session.open("tab")["handle"]
        self.session.navigate(url)

    @property
    def session(self):
        self._session.switch_to_window(self._handle)
        return self._session

    def type(self, selector, text):
        field = self.session.find_element("css selector", selector)
        field.clear()
        field.send_keys(text)

    def press(self, name):
        path = f'//button[(.="{name}" or @aria-label="{name}") and not(@hidden)]'
        self.session.find_element("xpath", path).click()

    def send(self, text):
        self.type("#message", text)
        self.press("Send")

    def expect(self, selector, texts):
        script = """return [...document.querySelectorAll(arguments[0])].map(
          node => node.tagName == "TEXTAREA" ? node.value : node.textContent)"""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.session.execute_script(script, [selector]) == texts)
        assert self.session.execute_script(script, [selector]) == texts

    def expect_answers(self, *texts):
        self.expect(".answer:has(.foot) .markdown", list(texts))


def test_the_main_flow(restartable, parrot, seer, gate, tmp_path):
    with firefox(tmp_path) as session:
        first = Tab(session, restartable.url)
        first.expect("#context", ["2,048 tokens"])
        first.press("Settings")
        first.type("[name=temperature]", "0,7")
        first.type("[name=system]", "Be kind.")
        session.find_element("name", "speculate").send_keys("Off")
        first.press("Done")
        first.type("#message", "one")
        first.session.refresh()
        first.expect("#message", ["one"])
        first.press("Send")
        first.expect_answers("one")
        records = session.execute_script("return Object.values(localStorage)", sandbox=None)
        assert {json.loads(text).get("value") for text in records} >= {0.7, "Be kind."}

        # Two tabs stream in one chat.
        second = Tab(session, session.get_url())
        gate.allow(3)
        first.send("abcdefghij")
        second.expect(".markdown", ["one", "abc"])
        second.send("two")
        first.expect(".user", ["one", "abcdefghij", "two"])
        gate.open()
        for tab in (first, second):
            tab.expect_answers("one", "abcdefghij", "two")

        # A reload in the middle of a retry keeps both answers.
        gate.allow(2)
        first.press("Retry")
        first.expect(".markdown", ["one", "abcdefghij", "tw"])
        first.session.refresh()
        first.expect(".remark", ["Stopped."])
        gate.open()
        first.press("Previous answer")
        first.expect_answers("one", "abcdefghij", "two")

        # An edit is sent while the server is down, and again when it is back.
        restartable.kill()
        first.press("Edit message")
        first.type(".editor textarea", "uno")
        first.press("Send edit")
        first.expect(".remark", ["The server cannot be reached. Is forerun serve still running?"])
        restartable.start(parrot)
        first.press("Retry")
        first.expect_answers("uno")
        first.press("Previous message")
        first.expect_answers("one", "abcdefghij", "two")

        # One tab picks another model, and the other follows.
        restartable.start_entries([entry_of(parrot, "plain"), entry_of(parrot, "twin")])
        first.expect("#picker option:enabled", ["plain (loaded)", "twin (loaded)"])
        first.session.find_element("css selector", "[value=twin]").click()
        second.expect("#picker :checked", ["twin"])
        first.press("Retry with twin")
        first.expect("article:last-child .writer", ["twin"])

        second.press("Delete uno")
        first.expect("#chats .open", [])
        second.press("Undo")
        first.expect("#chats .open", ["uno"])

        # The first release's store opens.
        store = json.loads((DATA / "page-store.json").read_bytes())
        script = "Object.assign(localStorage, arguments[0])"
        second.session.execute_script(script, [store], sandbox=None)
        first.press("¿Qué tal? 👋")
        first.expect(".user", ["¿Qué tal? 👋", "Two\nlines"])

        # Attachments outlast a reload, a deletion and its Undo.
        restartable.start(seer)
        first.press("New chat")
        noise(4, 3).save(tmp_path / "cat.png")
        (tmp_path / "notes.txt").write_text("Grüße", "utf-16")
        paths = f"{tmp_path / 'cat.png'}\n{tmp_path / 'notes.txt'}"
        chooser = first.session.find_element("css selector", "#composer input")
        first.session.execute_script("arguments[0].hidden = false", [chooser])  # to take keys
        chooser.send_keys(paths)
        first.expect("#composer button.chip", ["", "notes.txt12 B"])
        first.session.refresh()
        first.expect("#composer button.chip", ["", "notes.txt12 B"])
        first.press("Send")
        first.expect_answers("Seen.")
        assert seer.encoded == [(4, 3)]
        first.press("Delete cat.png, notes.txt")
        first.press("Undo")
        second.expect("#chats li:first-child .open", ["cat.png, notes.txt"])
        second.press("cat.png, notes.txt")
        second.expect("article .chip", ["", "notes.txt12 B"])
        second.press("Open notes.txt")
        second.expect("#viewer pre", ["Grüße"])
