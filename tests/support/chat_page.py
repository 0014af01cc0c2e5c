"""Using the chat page through Playwright, and a model for it to talk to."""

import base64
import io
import json
import threading

from PIL import Image

from support.scripted import scripted_model


def last_message(prompt):
    return prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]


def parrot_model(folder, **options):
    """Answers a message with its own text. A token is a byte."""
    return scripted_model(folder, last_message, "hermes", **options)


class Gate:
    """Lets a backend sample in only so many passes. With guessing off, each gives a token."""

    def __init__(self, submit):
        self._submit, self._left, self._changed = submit, None, threading.Condition()
        self.counts_prefill = False  # whether the passes that only read a prompt count too

    def submit(self, spans):
        with self._changed:
            self._changed.wait_for(lambda: self._left != 0)
            if self._left and (self.counts_prefill or any(span.sample for span in spans)):
                self._left -= 1
        return self._submit(spans)

    def hold(self, page, passes):
        """Also turns guessing off in the page's conversation."""
        configure(page, speculate="off")
        self.allow(passes)

    def allow(self, passes):
        with self._changed:
            self._left = passes
            self._changed.notify_all()

    def open(self):
        self.allow(None)


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def send(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def ask(page, text):
    """The finished answer."""
    answer = page.locator(".answer").nth(page.locator(".answer").count())
    send(page, text)
    expect(answer.locator(".foot")).to_be_visible()
    return answer


def attach(within, files):
    """Gives {name: bytes} to an edit's button, or to that of a page's message box."""
    page, form = (within.page, within) if hasattr(within, "page") else (within, composer(within))
    with page.expect_file_chooser() as chooser:
        button(form, "Attach files").click()
    kind = "application/octet-stream"
    chooser.value.set_files([{"name": n, "mimeType": kind, "buffer": b} for n, b in files.items()])


def composer(page):
    return page.locator("#composer")


def expect_chips(within, *names):
    """Waits for these attachments, in an edit or in a page's message box."""
    chips = (within if hasattr(within, "page") else composer(within)).locator("button.chip")
    expect(chips).to_have_count(len(names))
    for index, name in enumerate(names):
        expect(chips.nth(index)).to_have_accessible_name(f"Open {name}")


def expect_picture(canvas, file):
    """Waits until a canvas has the pixels of this small file."""
    pixels = list(Image.open(io.BytesIO(file)).convert("RGBA").tobytes())
    canvas.page.wait_for_function(
        """([node, pixels]) =>
          node.getContext("2d").getImageData(0, 0, node.width, node.height).data + "" == pixels""",
        arg=[canvas.element_handle(), pixels],
    )


def edit(page, noun, index, text, way=None):
    """Types over a turn's "message" or "answer", and presses the button `way`, if it is given."""
    turn = page.locator("article").nth(index)
    button(turn, f"Edit {noun}").click()
    turn.get_by_label(f"Edited {noun}").fill(text)
    if way:
        button(turn, way).click()


def configure(page, **settings):
    page.click("#open-settings")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "speculate" else field.fill)(str(value))
    button(page, "Done").click()


def expect_settings(page, **settings):
    page.click("#open-settings")
    for name, value in settings.items():
        expect(page.locator(f"[name={name}]")).to_have_value(str(value))
    button(page, "Done").click()


def expect_thread(page, messages, answers=None):
    """Waits for these turns, all finished. A parrot's answers are the messages."""
    expect(page.locator(".user")).to_have_text(messages)
    expect(page.locator(".markdown")).to_have_text(answers or messages)
    expect(page.locator(".foot")).to_have_count(len(messages))


def another_tab(page, url=None):
    other = page.context.new_page()
    other.goto(url or page.url)
    return other


def said(page):
    """The texts of the last request for an answer."""
    return [message["content"] for message in page.sent[-1]["messages"]]


def plain_content(message):
    """Its text, or a list of texts and the bytes of pictures."""
    if isinstance(content := message["content"], str):
        return content
    return [
        part.get("text") or base64.b64decode(part["image_url"]["url"].partition(",")[2])
        for part in content
    ]


def contents(page):
    """Those of the last request for an answer."""
    return list(map(plain_content, page.sent[-1]["messages"]))


def exported(page):
    with page.expect_download() as download:
        button(page, "Export this chat").click()
    return json.loads(download.value.path().read_bytes())


def stored(page):
    return page.evaluate("({...localStorage})")


def fill_storage(page):
    """Leaves no space. The keys are numbers."""
    page.evaluate(
        """() => { for (let size = 1 << 23; size; size >>= 1)
          try { localStorage.setItem(size, "x".repeat(size)) } catch {} }"""
    )
