"""Files that the release wrote open in this version."""

import json
import shutil

import pytest
from support.browser import chromium
from support.chat_page import configure
from support.command import forerun_command
from support.server import serve_command
from support.tiny import user

import forerun
from compatibility.fixed_models import DATA
from compatibility.record_files import JOB_FLAGS

MODEL = DATA / "model"
EXPORTS = json.loads((DATA / "export-tokens.json").read_bytes())


def test_a_saved_chat_goes_on(tmp_path):
    stored = json.loads((DATA / "chat.json").read_bytes())
    flags = "--load", shutil.copy(DATA / "chat.json", tmp_path), "--seed=1", "--max-tokens=8"
    done = forerun_command("chat", "-m", MODEL, *flags, input=b"/system\nMore?\n/save\n")
    assert done.returncode == 0 and "Sé breve." in done.stderr
    with forerun.load(MODEL) as model:
        answer = model.generate(stored + user("More?"), seed=1, max_tokens=8)
    saved = json.loads((tmp_path / "chat.json").read_bytes())
    assert saved == [*stored, *user("More?"), answer.message]


def test_a_half_finished_job_goes_on(tmp_path):
    job = shutil.copytree(DATA / "batch", tmp_path / "job")
    *done_before, torn = (job / "out.jsonl").read_bytes().splitlines(True)
    assert len(done_before) == 4 and b'"error"' in done_before[2] and not torn.endswith(b"\n")

    # No --seed: it has to come from out.jsonl.resume.
    done = forerun_command("batch", "-m", MODEL, *JOB_FLAGS, job / "in.jsonl", job / "out.jsonl")
    assert done.returncode == 0, done.stderr
    lines = (job / "out.jsonl").read_bytes().splitlines(True)
    assert lines[:4] == done_before
    expected = (job / "finished.jsonl").read_bytes().splitlines()
    for record, old in zip(map(json.loads, lines), map(json.loads, expected), strict=True):
        assert record.keys() >= old.keys() and ("error" in record) == ("error" in old)
        same = old.keys() - {"stats", "error"}  # an error's wording may improve
        assert {key: record[key] for key in same} == {key: old[key] for key in same}


def test_a_finished_job_stays_as_it_is(tmp_path):
    job = shutil.copytree(DATA / "batch", tmp_path / "job")
    shutil.copy(job / "finished.jsonl", job / "out.jsonl")
    done = forerun_command("batch", "-m", MODEL, *JOB_FLAGS, job / "in.jsonl", job / "out.jsonl")
    assert done.returncode == 0, done.stderr
    assert (job / "out.jsonl").read_bytes() == (job / "finished.jsonl").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_tokens_that_it_gave(name):
    with forerun.load(DATA / "exports" / name) as model:
        for request, tokens in EXPORTS[name]:
            assert model.generate(**request).tokens == tokens


def _assert_shows(page, chat):
    from playwright.sync_api import expect

    expect(page.locator(".user")).to_have_text([turn["user"] for turn in chat["turns"]])
    for number, turn in enumerate(chat["turns"]):
        shown, answer = page.locator(".answer").nth(number), turn["answer"]
        expect(shown.locator(".markdown")).to_have_text(answer["content"])
        expect(shown.locator(".reasoning div")).to_have_text(answer["reasoning"])
        if "error" in answer:
            expect(shown).to_contain_text(answer["error"])
        else:
            expect(shown).to_contain_text(f"seed {answer['seed']}")
            expect(shown).to_contain_text(f"{answer['timings']['prompt_tokens']} tokens")
        if answer["finish"] == "length":
            expect(shown).to_contain_text("Cut short")
    expect(page.locator(".dropped")).to_have_count(int(chat["dropped"] > 0))
    page.click("#open-settings")
    for name, value in {"system": chat["system"], **chat["settings"]}.items():
        expect(page.locator(f"#settings [name={name}]")).to_have_value(str(value))
    page.get_by_role("button", name="Done").click()


@pytest.mark.slow
def test_the_page_shows_every_stored_chat_turn_and_setting():
    store = json.loads((DATA / "page-store.json").read_bytes())
    chats = [json.loads(text) for key, text in store.items() if key.startswith("forerun.chat.")]
    with serve_command(MODEL) as site, chromium() as browser:
        from playwright.sync_api import expect

        items = [{"name": name, "value": value} for name, value in store.items()]
        state = {"origins": [{"origin": site.url, "localStorage": items}]}
        page = browser.new_context(storage_state=state).new_page()
        page.goto(site.url)
        expect(page.locator("#chats .open")).to_have_count(3)
        expect(page.locator("#theme")).to_have_value("dark")
        expect(page.locator("#tint")).to_be_checked()
        for chat in chats:
            page.locator("#chats .open", has_text=chat["turns"][0]["user"]).click()
            _assert_shows(page, chat)
        expect(page.locator("#notice")).to_be_hidden()
        assert page.evaluate("({...localStorage})") == store

        # A change copies a chat to today's format, which then has to hold all of it alone.
        for chat in chats:
            page.locator("#chats .open", has_text=chat["turns"][0]["user"]).click()
            chat["settings"]["top_k"] = 77
            configure(page, top_k=77)
            page.evaluate("key => localStorage.removeItem(key)", f"forerun.chat.{chat['id']}")
            page.reload()
            _assert_shows(page, chat)
