import json
import re
import threading

import pytest
from support.browser import chromium, served
from support.engine import loop_of
from support.scripted import scripted_model
from support.tiny import user

pytestmark = pytest.mark.slow

# As the first release stores it. Every later one must open it.
STORED = """{"version": 1, "id": "old", "updated": 1700000000000, "system": "Be brief.",
"settings": {"temperature": 0}, "dropped": 0, "turns": [{"user": "Count.", "answer": {
"content": "One, **two**.", "reasoning": "", "guessed": {"content": [[7, 10]], "reasoning": []},
"finish": "stop", "seed": 3, "timings": {"queue_ms": 100, "prefill_ms": 300, "decode_ms": 1600,
"ttft_ms": 400, "total_ms": 2000, "prompt_tokens": 9, "cached_tokens": 0, "generated_tokens": 5,
"decode_tps": 2.5, "drafted_tokens": 2, "accepted_tokens": 1}}}]}"""


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """Answers a message with its own text."""

    def last_message(prompt):
        return prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]

    folder = tmp_path_factory.mktemp("parrot")
    with scripted_model(folder, last_message, "hermes", context=2048) as model:
        yield model


@pytest.fixture(scope="module")
def url(parrot):
    with served(parrot) as url:
        yield url


@pytest.fixture
def visit(browser, url):
    """Opens the page, and afterwards checks that it raised nothing and asked nobody else."""
    contexts, problems = [], []

    def open_page(at=url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.sent = []

        def note_request(request):
            if not request.url.startswith((at, "blob:")):
                problems.append(request.url)
            if request.method == "POST":
                page.sent.append(request.post_data_json)

        page.on("request", note_request)
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda line: re.search("Policy|404", line.text) and problems.append(line)
        )
        page.goto(at)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def page(visit):
    return visit()


@pytest.fixture
def stall(parrot, monkeypatch):
    """Holds the model after five passes, until the event is set."""
    backend, release, passes = loop_of(parrot)._backend, threading.Event(), iter(range(5))
    submit = backend.submit

    def held(spans):
        if next(passes, None) is None:
            release.wait()
        return submit(spans)

    monkeypatch.setattr(backend, "submit", held)
    yield release
    release.set()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    button(page, "Send").click()


def ask(page, text):
    """The finished answer."""
    answer = page.locator(".answer").nth(page.locator(".answer").count())
    send(page, text)
    expect(answer.locator(".foot")).to_be_visible()
    return answer


def configure(page, **settings):
    page.click("#open-settings")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "speculate" else field.fill)(str(value))
    button(page, "Done").click()


def said(page):
    return [message["content"] for message in page.sent[-1]["messages"]]


def test_a_real_model_says_what_it_says_through_the_api(visit, smollm2):
    settings = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "max_tokens": 10}
    settings |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}
    settings |= {"seed": 0, "speculate": "ngram"}
    messages = [{"role": "system", "content": "Be kind."}, *user("Why is the sky blue?")]
    expected = smollm2.generate(messages, **settings)
    with served(smollm2) as url:
        page = visit(url)
        configure(page, system="Be kind.", **settings)
        answer = ask(page, "Why is the sky blue?")
    assert page.sent == [{**settings, "messages": messages, "stream": True}]
    expect(page.locator("h1")).to_have_text("SmolLM2-135M-Instruct")
    expect(answer.locator(".markdown")).to_have_text(expected.text)
    prefill = f"Prefill.*{expected.stats.prompt_tokens} tokens"
    expect(answer).to_contain_text(re.compile(f"Cut short.*Queue.*{prefill}.*Decode.*10 tokens"))


def test_markdown_and_reasoning(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    answer = ask(
        page,
        "<think>Hmm.</think># Title\n\n**b** *i* `a<b` &copy; \\* [link](/page/icon.svg)\n\n"
        "3. three\n   - inner\n\n> quote\n\n|h|n|\n|-|-:|\n|c|1|\n\n```py\nif a:\n    b()\n```",
    )
    texts = {"h2": "Title", "strong": "b", "p > code": "a<b", "ol[start='3'] ul li": "inner"}
    texts |= {"blockquote": "quote", "td >> nth=1": "1", ".reasoning div": "Hmm."}
    for selector, text in texts.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer).to_contain_text("© * [link](/page/icon.svg)")
    answer.locator("figure button").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if a:\n    b()"
    with page.expect_download() as download:
        button(page, "Export this chat").click()
    assert json.loads(download.value.path().read_bytes())[1]["reasoning_content"] == "Hmm."


def test_text_stays_text(page, url):
    literal = [
        "<script>window.ran = 1</script>",
        "<img src=x onerror='window.ran = 1'>",
        "<!-- hidden --> <b>bold</b>",
        "[a](javascript:window.ran=1) [b](data:text/html,x) [c](JaVaScRiPt&#58;x)",
    ]
    text = "\n\n".join([*literal, f"![cat]({url}/cat.png) &lt;i&gt;"])
    answer = ask(page, text)
    assert page.locator(".user").text_content() == text
    expect(answer.locator(".markdown p")).to_have_text([*literal, "Image: cat <i>"])
    tags = page.locator(".markdown *, .user *, #chats .open *").evaluate_all(
        "nodes => nodes.map(node => node.tagName)"
    )
    assert set(tags) - {"SPAN"} == {"P", "A"}
    expect(answer.locator("a")).to_have_attribute("href", f"{url}/cat.png")
    assert page.evaluate("window.ran") is None


def test_the_tint_marks_exactly_the_guessed_tokens(page):
    """The events are made here, so that the guesses fall in awkward places."""
    source = "a ‹a› **b‹old** an›d 😀 [x](mailto:x) ‹x›\n\n> one\n> ‹one›\n\n```py\n‹py›\npy\n```"
    deltas = [{"delta": {"content": text}} for text in re.split("[‹›]", source)]
    events = [{"choices": [delta], "guessed": [n % 2 == 1]} for n, delta in enumerate(deltas)]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    answer = ask(page, "hello")
    first = answer.locator(".guessed").first
    expect(first).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_role("switch").check()
    expect(first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    answer.locator(".guessed").evaluate_all(
        "all => all.forEach(n => n.append('›') || n.prepend('‹'))"
    )
    shown = answer.locator(".markdown :is(p, pre)").all_text_contents()
    assert shown == ["a ‹a› b‹old›‹ an›d 😀 x ‹x›", "one‹one›", "‹py›\npy"]


def test_the_servers_guesses_are_tinted(page):
    configure(page, speculate="ngram", max_tokens=61)  # before the end token, which has no text
    answer = ask(page, "The quick brown fox jumps over the lazy dog, and then wanders off home.")
    kept = int(re.search(r"(\d+) of \d+ guesses kept", answer.inner_text())[1])
    assert 0 < kept == len("".join(answer.locator(".guessed").all_text_contents()))


def test_stop_keeps_the_answer_so_far_and_retry_replaces_it(page, stall):
    configure(page, speculate="off")
    send(page, "abcdefghij")
    expect(page.locator(".markdown")).to_contain_text("abc")
    page.keyboard.press("Escape")
    expect(page.locator(".answer")).to_contain_text(re.compile("abcd?e?Stopped"))
    stall.set()
    button(page, "Retry").click()
    expect(page.locator(".timeline")).to_be_visible()
    expect(page.locator(".markdown")).to_have_text(["abcdefghij"])
    assert said(page) == ["abcdefghij"]


def test_a_reload_in_the_middle_keeps_the_answer_so_far(page, stall):
    configure(page, speculate="off")
    send(page, "abcdefghij")
    expect(page.locator(".markdown")).to_contain_text("abc")
    page.reload()
    expect(page.locator(".markdown")).to_contain_text("abc")
    expect(button(page, "Retry")).to_be_visible()


def test_an_answer_goes_on_in_its_own_conversation(page, stall):
    configure(page, speculate="off")
    send(page, "abcdefghij")
    expect(button(page, "Stop")).to_be_visible()
    button(page, "New chat").click()
    stall.set()
    ask(page, "other")
    button(page, "abcdefghij").click()
    expect(page.locator(".markdown")).to_have_text(["abcdefghij"])


def test_failures_are_explained_and_lose_nothing(page):
    ask(page, "one")
    configure(page, speculate="draft")
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("draft_model")
    expect(page.locator(".markdown")).to_have_text(["one"])
    configure(page, speculate="")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    expect(ask(page, "two")).to_contain_text("cannot be reached")
    page.route("**/chat/completions", lambda route: route.fulfill(body=""), times=1)
    expect(ask(page, "three")).to_contain_text("connection was lost")
    ask(page, "four")
    assert said(page) == ["one", "one", "four"]


def test_a_setting_out_of_range_is_not_taken(page):
    configure(page, top_p=2)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.fill("[name=top_p]", "0.5")
    page.keyboard.press("Escape")
    ask(page, "a")
    assert page.sent[0]["top_p"] == 0.5


def test_a_full_context_drops_the_oldest_turns_and_says_so(page):
    configure(page, system="S", max_tokens=1)
    for letter in "abc":
        ask(page, letter * 800)
    assert said(page) == ["S", "b" * 800, "b", "c" * 800]
    expect(page.locator(".dropped")).to_contain_text("1 turn above")
    expect(ask(page, "d" * 3000)).to_contain_text("2048")
    expect(page.locator(".dropped")).to_contain_text("1 turn above")
    with page.expect_download() as download:
        button(page, "Export this chat").click()
    assert json.loads(download.value.path().read_bytes())[1] == user("a" * 800)[0]


def test_conversations_are_kept_shared_between_tabs_and_deleted(page, url):
    ask(page, "first")
    other = page.context.new_page()
    other.goto(url)
    ask(other, "second")
    expect(page.locator("#chats .open")).to_have_text(["second", "first"])
    page.reload()
    expect(page.locator(".markdown")).to_have_text(["first"])
    button(page, "Delete first").click()
    expect(other.locator("#chats .open")).to_have_text(["second"])
    button(page, "Undo").click()
    other.reload()
    expect(other.locator("#chats .open")).to_have_text(["second", "first"])


def test_the_first_stored_format_opens_and_what_is_unreadable_is_left_alone(page):
    unreadable = {"new": '{"version": 99}', "cut": STORED[:50]}
    unreadable["odd"] = STORED.replace('"old"', '"odd"').replace('"Count."', "null")
    for name, value in {"old": STORED, **unreadable}.items():
        page.evaluate("pair => localStorage.setItem(...pair)", [f"forerun.chat.{name}", value])
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("kept, but not shown")
    button(page, "Count.").click()
    expect(page.locator("strong .guessed")).to_have_text("two")
    expect(page.locator(".legend b")).to_have_text(["100 ms", "300 ms", "1.60 s"])
    queue, prefill, decode = (part.bounding_box()["width"] for part in page.locator(".bar *").all())
    assert (prefill / queue, decode / queue) == pytest.approx((3, 16), rel=0.02)
    ask(page, "more")
    assert said(page) == ["Be brief.", "Count.", "One, **two**.", "more"]
    for name, value in unreadable.items():
        assert page.evaluate(f"localStorage.getItem('forerun.chat.{name}')") == value


def test_full_storage_is_reported_and_the_chat_goes_on(page):
    page.evaluate(
        """() => { for (let size = 1 << 23; size; size >>= 1)
          try { localStorage.setItem(size, "x".repeat(size)) } catch {} }"""
    )
    expect(ask(page, "hello")).to_contain_text("hello")
    expect(page.get_by_role("alert")).to_contain_text("could not be saved")


def test_the_key_is_asked_for_once(visit, parrot):
    with served(parrot, key="right") as url:
        page = visit(url)
        for key in ("wrong", "right"):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(page.get_by_text("That key was refused")).to_be_visible()
        expect(page.locator("h1")).not_to_be_empty()
        page.reload()
        expect(ask(page, "hello").locator(".timeline")).to_be_visible()
    assert "right" not in page.evaluate("JSON.stringify(localStorage)")


def test_the_keyboard_alone_is_enough(page):
    expect(page.locator("#message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".timeline")).to_be_visible()
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Retry")).to_be_focused()
    with page.expect_request("**/chat/completions"):
        page.keyboard.press("Enter")
    expect(page.locator("#message")).to_be_focused()
    assert said(page) == ["a\nb"]


def test_the_theme_follows_the_system_until_one_is_chosen(visit):
    page = visit(color_scheme="dark")

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    assert brightness() < 64
    page.get_by_label("Theme").select_option("light")
    page.reload()
    assert brightness() > 192


def test_nothing_overflows_a_phone(visit):
    page = visit(viewport={"width": 320, "height": 560}, is_mobile=True, has_touch=True)
    wide = "w" * 70
    ask(page, f"{wide}\n\n```\n{wide}\n```\n\n|a|b|\n|-|-|\n|{wide}|c|")
    for selector in ("html", "#scroller"):
        assert page.locator(selector).evaluate("node => node.scrollWidth") == 320
    expect(button(page, "Retry")).to_be_in_viewport()
    button(page, "Chats").tap()
    button(page, "New chat").tap()
    expect(page.get_by_role("navigation")).to_be_hidden()
    button(page, "Settings").tap()
    expect(button(page, "Done")).to_be_in_viewport()
