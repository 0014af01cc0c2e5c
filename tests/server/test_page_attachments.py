"""Pictures and text files on the page: how they come, and what the model gets."""

import pytest
import transformers
from PIL import Image, ImageDraw, ImageFont
from support.adapters import save_adapter
from support.browser import served
from support.chat_page import (
    ask,
    attach,
    box,
    button,
    configure,
    contents,
    expect,
    expect_chips,
    expect_picture,
    exported,
    said,
    send,
)
from support.encoders import bert
from support.fake_vision import file_of, noise
from support.server import entry_of, serve_command

import forerun
from forerun._cli.attachments import message_with, read_attachment
from forerun._server import limits
from forerun._server.pictures import PICTURE_LIMITS

pytestmark = pytest.mark.slow

CAT, DOG = file_of(noise(4, 3)), file_of(noise(3, 5, 1), "JPEG")


@pytest.fixture
def page(visit, seer_url):
    return visit(seer_url)


def transfer(page, files, **texts):
    """A DataTransfer, as a paste or a drag has."""
    return page.evaluate_handle(
        """([files, texts]) => {
          const data = new DataTransfer();
          for (const [name, bytes] of files)
            data.items.add(new File([Uint8Array.from(bytes)], name));
          for (const [kind, text] of Object.entries(texts)) data.setData(`text/${kind}`, text);
          return data;
        }""",
        [[[name, list(data)] for name, data in files.items()], texts],
    )


def paste(target, data):
    """Whether the page left the paste to the browser."""
    return target.evaluate(
        """(node, clipboardData) => node.dispatchEvent(
          new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }))""",
        data,
    )


def test_files_come_by_button_paste_and_drop(visit, seer_url):
    page = visit(seer_url, permissions=["clipboard-read", "clipboard-write"])
    attach(page, {"cat.png": CAT})
    page.evaluate(
        """bytes => navigator.clipboard.write([new ClipboardItem(
          { "image/png": new Blob([Uint8Array.from(bytes)], { type: "image/png" }) })])""",
        list(file_of(noise(2, 2))),
    )
    box(page).press("Control+v")
    expect_chips(page, "cat.png", "image.png")
    assert paste(box(page), transfer(page, {"cell.png": CAT}, plain="12", html="<td>12</td>"))
    dragged = {"dataTransfer": transfer(page, {"a.txt": b"A", "cat.png": CAT, "dog": DOG})}
    page.dispatch_event("#scroller", "dragover", dragged)
    expect(page.locator("#composer.receiving")).to_be_visible()
    page.dispatch_event("#scroller", "drop", dragged)
    expect_chips(page, "cat.png", "image.png", "a.txt", "dog")
    expect(page.locator(".receiving")).to_have_count(0)

    button(page, "Remove image.png").press("Enter")
    expect(button(page, "Remove a.txt")).to_be_focused()
    button(page, "Remove a.txt").press("Enter")
    button(page, "Undo").click()
    expect_chips(page, "cat.png", "a.txt", "dog")
    ask(page, "Which?")
    assert contents(page) == [[CAT, DOG, "a.txt:\n```\nA\n```\n\nWhich?"]]
    expect_chips(page)

    button(page, "Edit message").click()
    paste(page.get_by_label("Edited message"), transfer(page, {"b.txt": b"B"}))
    expect_chips(page.locator(".editor"), "cat.png", "a.txt", "dog", "b.txt")


def test_a_message_is_the_command_lines(page, tmp_path, monkeypatch):
    poem = "Grüße 👋\r\n````\r\n\tend\r\n\r\n"
    files = {
        f"{way}.txt": poem.encode(way) for way in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
    }
    files |= {"empty": b"", "one": b"1", "old mac": b"a\rb\r", "BM.txt": b"BMW and GIF89a"}
    files |= {"drawing.svg": b"<svg/>", "misnamed.txt": CAT}
    for form in "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF":
        files[form] = file_of(noise(3, 2), form)
    monkeypatch.chdir(tmp_path)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    attach(page, files)
    answer = ask(page, "Compare.")  # it waits for those that are still being read
    assert said(page) == [message_with([read_attachment(name) for name in files], "Compare.")]
    expect(answer.locator(".legend .pictures")).to_contain_text("Pictures")
    assert exported(page)[0] == page.sent[-1]["messages"][0]


def test_names_and_contents_stay_text_and_open_larger(page):
    name, text = '<img src=x onerror="1">.html', "<script>alert(1)</script><b>bold</b>"
    attach(page, {name: text.encode(), "cat.png": CAT, "scan": file_of(noise(2, 2), "TIFF")})
    expect_chips(page, name, "cat.png", "scan")
    ask(page, "")
    expect(page.locator("#chats .open")).to_have_text(f"{name}, cat.png, scan")
    viewer = page.get_by_role("dialog")
    button(page, f"Open {name}").press("Enter")
    expect(viewer.get_by_role("heading")).to_have_text(name)
    expect(viewer.locator("pre")).to_have_text(text)
    page.keyboard.press("Escape")
    expect(button(page, f"Open {name}")).to_be_focused()
    expect_picture(page.locator("article canvas"), CAT)
    button(page, "Open cat.png").click()
    expect_picture(viewer.get_by_role("img", name="cat.png"), CAT)
    with page.expect_download() as download:
        viewer.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == CAT
    button(page, "Close").click()
    button(page, "Open scan").click()
    expect(viewer).to_contain_text("cannot show the picture")


def test_a_photo_is_shown_upright(page):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    attach(page, {"photo.jpg": file_of(noise(40, 20), "JPEG", exif=exif)})
    button(page, "Open photo.jpg").click()
    expect(page.get_by_role("dialog")).to_contain_text("20 \N{MULTIPLICATION SIGN} 40")
    shape = page.get_by_role("img", name="photo.jpg").bounding_box()
    assert (shape["width"], shape["height"]) == (20, 40)


def test_what_cannot_be_attached_is_named_and_the_rest_stays(page, monkeypatch):
    for name, most in {"bytes": 2048, "pixels": 10**6, "count": 2}.items():
        monkeypatch.setitem(PICTURE_LIMITS, name, most)
    page.reload()
    expect(page.locator("#context")).to_contain_text("tokens")
    box(page).fill("Look.")
    refused = {
        "a.zip": (b"PK\3\4\0\0\x08\0\xe9", "is neither a picture nor text"),
        "b.txt": ("café".encode("cp1252"), "is not UTF-8 or UTF-16 text"),
        "c.pdf": (b"%PDF-1.7\n", "is a PDF"),
        "d.jpg": (b"\0\0\0\x18ftypheic\0\0\0\0", "is a HEIC picture"),
        "e.png": (CAT.ljust(3072), "has 3 KiB, over the limit of 2 KiB"),
        "f.png": (file_of(Image.new("1", (2000, 501))), "has 2000 by 501 pixels"),
        "g.log": (b"x" * (limits.BODY_BYTES + 2**20), "has 5 MiB, over the limit of 4 MiB"),
    }
    for name, (data, reason) in refused.items():
        attach(page, {name: data, "cat.png": CAT})
        expect(page.get_by_role("alert")).to_contain_text(f"{name} {reason}")
    attach(page, {"dog.jpg": DOG, "copy.png": CAT})
    expect(page.locator("#files-note")).to_contain_text("3 pictures, over the limit of 2")
    box(page).press("Enter")
    button(page, "Remove copy.png").click()
    box(page).press("Enter")
    expect(page.locator(".foot")).to_be_visible()
    assert len(page.sent) == 1
    assert contents(page) == [[CAT, DOG, "Look."]]

    attach(page, {"copy.png": CAT})
    ask(page, "More.")
    assert contents(page) == [[CAT, "More."]]
    expect(page.locator(".dropped")).to_contain_text("takes no more attachments")


def test_a_damaged_picture_is_named_and_can_be_edited_away(page):
    attach(page, {"cat.png": CAT, "cut.png": file_of(noise(9, 9))[:-100]})
    expect(ask(page, "Look.").locator(".error")).to_contain_text("cut.png is damaged")
    button(page, "Edit message").click()
    button(page, "Remove cut.png").click()
    button(page, "Send edit").click()
    expect(page.locator(".legend")).to_be_visible()
    assert contents(page) == [[CAT, "Look."]]
    attach(page, {"stub.png": CAT[:12]})  # this is refused as soon as its tokens are counted
    expect(ask(page, "And?").locator(".error")).to_contain_text("stub.png is damaged")
    ask(page, "Then this.")
    assert contents(page) == [[CAT, "Look."], "Seen.", "Then this."]


def test_pictures_count_when_room_is_made(page):
    first, second, third = (file_of(noise(25, 25, seed)) for seed in range(3))  # 625 tokens each
    for picture in first, second:
        attach(page, {"p.png": picture})
        ask(page, "Look.")
    assert contents(page) == [[first, "Look."], "Seen.", [second, "Look."]]
    attach(page, {"p.png": third})
    ask(page, "Look.")
    assert contents(page) == [[third, "Look."]]
    expect(page.locator(".dropped")).to_contain_text("context is full")
    attach(page, {"large.png": file_of(noise(50, 50))})
    expect(ask(page, "").locator(".error")).to_contain_text("too long with its attachments")
    ask(page, "Then this.")
    assert contents(page) == [[third, "Look."], "Seen.", "Then this."]


def test_the_wait_for_a_picture_is_explained(page, seer):
    seer.may_encode.clear()
    try:
        attach(page, {"new.png": file_of(noise(5, 5, 99))})
        send(page, "Look.")
        expect(page.locator(".wait")).to_have_text("Looking at the picture…")
        expect(page.get_by_role("status")).to_have_text("Looking at the picture…")
    finally:
        seer.may_encode.set()
    expect(page.locator(".legend li")).to_contain_text(["Queue", "Pictures", "Prefill", "Decode"])


def test_a_model_without_vision_says_so_and_loses_nothing(visit, restartable, parrot, seer):
    restartable.start_entries([entry_of(parrot, "blind"), entry_of(seer, "seer")])
    page = visit(restartable.url)
    note, picker = page.locator("#files-note"), page.locator("#picker")
    attach(page, {"cat.png": CAT})
    expect(note).to_contain_text("blind cannot see pictures. Remove them, or choose a model that")
    box(page).fill("Look.")
    box(page).press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Not sent")
    picker.select_option("seer")
    expect(note).to_be_hidden()
    button(page, "Send").click()
    expect(page.locator(".foot")).to_be_visible()

    picker.select_option("blind")
    expect(note).to_contain_text("gets this chat without them")
    button(page, "Retry with blind").click()
    expect(page.get_by_role("alert")).to_contain_text("blind cannot see pictures")
    assert len(page.sent) == 1
    expect(ask(page, "And?").locator(".remark")).to_have_text("The model did not get cat.png.")
    assert contents(page) == ["Look.", "Seen.", "And?"]
    picker.select_option("seer")
    expect(ask(page, "Again.").locator(".remark")).to_have_count(0)
    assert contents(page)[0] == [CAT, "Look."]


def test_an_encoder_is_not_offered(visit, restartable, parrot, seer, tmp_path):
    bert(tmp_path)
    with forerun.load(tmp_path, threads=1) as encoder:
        restartable.start_entries([entry_of(encoder, "vectors")])
        page = visit(restartable.url)
        expect(page.locator("#model-note")).to_contain_text("vectors turns texts into vectors")
        expect(ask(page, "hello").locator(".error")).to_contain_text("no model that can chat")
        assert not page.sent
        named = {"vectors": encoder, "plain": parrot, "seer": seer}
        restartable.start_entries([entry_of(model, name) for name, model in named.items()])
        button(page, "Retry").click()
        expect(page.locator(".markdown")).to_have_text("hello")
        expect(page.locator("#picker option")).to_have_text(["plain", "seer (loaded)"])
        restartable.kill()


def test_a_named_adapter_can_be_chosen(visit, parrot, tmp_path):
    base, chat = parrot.info.source, [{"role": "user", "content": "Hello"}]
    save_adapter(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(base), std=1)
    options, greedy = {"lora": {"poet": str(tmp_path)}}, {"temperature": 0, "max_tokens": 8}
    with forerun.load(base, threads=1, **options) as model:
        plain, adapted = (model.generate(chat, lora=name, **greedy).text for name in (None, "poet"))
    assert plain != adapted
    with serve_command(base, "--lora", f"poet={tmp_path}") as site:
        page = visit(site.url)
        configure(page, **greedy)
        page.locator("#picker").select_option("poet")
        expect(ask(page, "Hello").locator(".writer")).to_have_text("poet")
        assert exported(page)[-1]["content"] == adapted
        page.close()


def test_smolvlm_reads_a_word_as_it_does_for_python(visit):
    sign = Image.new("RGB", (700, 300), "khaki")
    ImageDraw.Draw(sign).text((60, 80), "WINDOW", fill="navy", font=ImageFont.load_default(120))
    photo, question = file_of(sign, "JPEG"), "What word is written in the picture?"
    source = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with forerun.load(source, image_max_tokens=64) as model, served(model) as url:
        page = visit(url)
        configure(page, temperature=0, max_tokens=12)
        attach(page, {"sign.jpg": photo})
        expect(ask(page, question).locator(".markdown")).to_contain_text("window", ignore_case=True)
        content = [{"type": "image", "image": photo}, {"type": "text", "text": question}]
        result = model.generate(
            [{"role": "user", "content": content}], temperature=0, max_tokens=12
        )
        assert exported(page)[-1]["content"] == result.text
        assert result.stats.cached_tokens > 64  # so the picture's bytes were the same
        page.close()
