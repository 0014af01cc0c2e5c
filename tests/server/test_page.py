"""What the page shows and sends in one tab, while nothing goes wrong."""

import json
import re

import pytest
from support.browser import served
from support.chat_page import ask, button, configure, expect, exported, said, send
from support.tiny import user

pytestmark = pytest.mark.slow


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
    fixed = {"model": smollm2.info.source, "stream": True, "return_progress": True}
    assert page.sent == [{**settings, "messages": messages, **fixed}]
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
    assert exported(page)[1]["reasoning_content"] == "Hmm."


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


@pytest.mark.parametrize("opening", ["", "1. ", "> "])
def test_code_is_copied_while_it_streams(visit, gate, opening):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    indent = opening.replace("1.", "  ")
    lines = [f"x{number}" for number in range(40)]
    source = f"{opening}```\n" + "".join(f"{indent}{line}\n" for line in [*lines, "```"])
    gate.hold(page, passes=source.index("x12") + 3)
    send(page, source)
    expect(page.locator("pre")).to_contain_text("x12")
    page.locator("figure button").hover()
    page.mouse.down()
    gate.allow(source.index("x30") - source.index("x12"))
    expect(page.locator("pre")).to_contain_text("x30")
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "\n".join(lines[:31])


def test_a_selection_outlasts_the_growth_of_its_paragraph(page, gate):
    gate.hold(page, passes=5)
    send(page, "abcdefghij")
    expect(page.locator(".markdown")).to_have_text("abcde")
    page.locator(".markdown p").evaluate(
        "p => getSelection().setBaseAndExtent(p.firstChild, 1, p.firstChild, 4)"
    )
    gate.open()
    expect(page.locator(".timeline")).to_be_visible()
    assert page.evaluate("String(getSelection())") == "bcd"


def test_an_answer_goes_on_in_its_own_conversation(page, gate):
    gate.hold(page, passes=5)
    send(page, "abcdefghij")
    expect(button(page, "Stop")).to_be_visible()
    button(page, "New chat").click()
    gate.open()
    ask(page, "other")
    button(page, "abcdefghij").click()
    expect(page.locator(".markdown")).to_have_text(["abcdefghij"])


def test_the_keyboard_alone_is_enough(page):
    expect(page.locator("#message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".timeline")).to_be_visible()
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Attach files")).to_be_focused()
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
    button(page, "Edit answer").tap()
    page.keyboard.type("a")
    expect(button(page, "Save")).to_be_in_viewport()
    assert page.locator("#scroller").evaluate("node => node.scrollWidth") == 320
    button(page, "Chats").tap()
    button(page, "New chat").tap()
    expect(page.get_by_role("navigation")).to_be_hidden()
    button(page, "Settings").tap()
    expect(button(page, "Done")).to_be_in_viewport()
