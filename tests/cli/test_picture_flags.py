"""--image, /image, and pictures in a batch."""

import base64
import io
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
from support.batch import records, write_requests
from support.command import assert_one_line_error
from support.fake_vision import load_seeing, parts, png
from support.terminal import seen
from support.tiny import user
from support.vision import save_vision_gguf, save_vision_model

import forerun
from forerun._cli import generate, main, prefill

SAME = "-m", "seeing", "--max-tokens=8", "--temperature=0", "--ignore-eos"
A, B = png(20, 20, 1), png(20, 20, 2)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    save_vision_model(folder := tmp_path_factory.mktemp("seeing"))
    with forerun.load(folder) as model:
        yield model


@pytest.fixture
def ask(seeing, tmp_path):
    """What Python answers to these parts."""
    (tmp_path / "seeing").symlink_to(seeing.info.source)
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "it's b.png").write_bytes(B)

    def ask(*items):
        chat = user(parts(*items))
        return seeing.generate(chat, max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)

    return ask


def part(data):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chances(record):
    return [entry["logprob"] for entry in record["logprobs"]]


@pytest.mark.parametrize(
    ("arguments", "stdin", "items"),
    [
        (["generate", "Hi", "--image=it's b.png", "--file=a.png"], b"", [B, A, "Hi"]),
        (["generate", "Hi", "--image=-", "--image=a.png"], B, [B, A, "Hi"]),
        (["generate", "--image=a.png"], b"Piped\n", [A, "Piped"]),
        (["run", "--image=a.png"], b"", [A]),
        (["run", "--prompt-file=words"], A, [A, "Hi"]),
    ],
    ids=range(5),
)
def test_ways_to_give_pictures(call, ask, arguments, stdin, items):
    Path("words").write_text("Hi")
    result = json.loads(call(*arguments, *SAME, "--json", "--logprobs=0", stdin=stdin).stdout)
    assert chances(result) == chances(ask(*items).to_dict()) and result["stats"]["vision_ms"] > 0


def test_a_path_among_the_words_stays_words_and_gets_a_note(call, ask):
    done = call("generate", "What is in ./a.png?", *SAME)
    assert done.stdout == ask("What is in ./a.png?").text + "\n"
    assert "only the name ./a.png; --image" in done.stderr and "\npictures" not in done.stderr
    assert "\npictures " in call("generate", "Hi", "--image=a.png", *SAME).stderr


def test_refusals(call, ask, tiny_folder):
    Path("words").write_text("Hi")
    for flags, status, words in [
        (["Hi", "--image=words"], 2, "words is not in a known format"),
        (["Hi", "--image=absent"], 1, "cannot read absent"),
        (["Hi", "--image=a.png", "--raw"], 2, "--raw"),
        (["--prompt-file=a.png"], 1, "--image"),
        (["Hi", "--image=a.png", "-m", tiny_folder], 2, "cannot see a.png"),
    ]:
        assert_one_line_error(call("generate", *SAME, *flags), status, words)


def test_names_as_terminals_give_them(call, ask, tmp_path):
    names = [
        "it's b.png",
        r"it\'s\ b.png",
        "'it'\\''s b.png' 'a.png' ",
        (tmp_path / "it's b.png").as_uri(),
        "a.png what is it?",
    ]
    lines = "".join(f"/image {name}\n" for name in names) + "Hi\n/retry\n/save chat"
    done = call("chat", *SAME, "--image=a.png", stdin=lines)
    asked, _ = json.loads(Path("chat").read_text())
    assert asked == {"role": "user", "content": [*map(part, [A, B, B, B, A, B]), *parts("Hi")]}
    assert done.stdout == (ask(A, B, B, B, A, B, "Hi").text + "\n") * 2
    assert "there is no file what" in done.stderr and " for pictures)" in done.stderr


def test_a_model_without_vision_gets_the_words_and_the_chat_keeps_its_pictures(
    call, ask, tiny, tiny_folder
):
    Path("chat").write_text(json.dumps(user([part(A), *parts("Hi")])))
    lines = f"/model {tiny_folder}\n/image a.png\n/retry\n/save\n/model seeing\n/retry"
    done = call("chat", *SAME, "--quant=none", "--load=chat", stdin=lines)
    blind = tiny.generate(user("Hi"), max_tokens=8, temperature=0, ignore_eos=True)
    assert done.stdout.startswith(blind.text + "\n") and done.stderr.count(" for pictures)") == 1
    assert "without its 1 picture" in done.stderr and "cannot see a.png" in done.stderr
    assert json.loads(Path("chat").read_text())[0]["content"][0] == part(A)


@pytest.mark.parametrize(
    "given",
    [
        {"type": "image", "image": "a.png"},
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "image", "path": "a.png", "image_url": "data:,"},
    ],
)
def test_a_saved_chat_opens_no_path(call, ask, given):
    Path("chat").write_text(json.dumps(user([given])))
    assert_one_line_error(call("chat", *SAME, "--load=chat"), 1, "never opens a path")


def test_pictures_count_when_turns_are_dropped(call, ask):
    context = 3 * ask(A, "Hi").stats.prompt_tokens
    done = call("chat", *SAME, f"--context={context}", stdin="/image a.png\nHi\n" * 4 + "/save c")
    assert done.returncode == 0 and "dropped the oldest" in done.stderr
    assert Path("c").read_text().count("data:image/png") == 4


def test_a_slow_picture_is_shown_as_progress(tiny_folder, tmp_path, monkeypatch):
    shown = threading.Event()

    class Screen(io.StringIO):
        def write(self, text):
            if "Encoding the picture" in text:
                shown.set()
            return super().write(text)

    model = load_seeing(tiny_folder, on_encode=lambda *_: shown.wait(60))
    (tmp_path / "a").write_bytes(png(3, 3))
    monkeypatch.setattr(generate, "load_model", lambda _: model)
    monkeypatch.setattr(prefill, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    flags = f"--image={tmp_path / 'a'}", "--max-tokens=1", "-q", "--progress"
    assert main(["generate", "Hi", *flags]) == 0
    assert shown.is_set() and seen(screen.getvalue()) == ""


def test_a_batch(call, ask, seeing):
    Path("cut.png").write_bytes(A[:200])
    requests = [
        {"prompt": "Hi", "images": ["a.png", part(B)["image_url"]["url"]]},
        {"prompt": "Hi", "images": ["cut.png"]},
        {"prompt": "Hi", "images": ["absent.png"]},
        {"messages": user([*parts("a.png"), part(A), {"type": "image", "path": "it's b.png"}])},
    ]
    job = "batch", write_requests(Path("in"), requests), "out", *SAME, "--logprobs=0"
    assert call(*job).returncode == 0
    first, cut, absent, last = records(Path("out"))
    assert chances(first) == chances(ask(A, B, "Hi").to_dict())
    assert chances(last) == chances(ask("a.png", A, B).to_dict())
    assert "cut short" in cut["error"] and "absent.png" in absent["error"]

    assert_one_line_error(call(*job, "--mmproj=none"), 1, "no --mmproj")
    assert_one_line_error(call(*job, "--image-max-tokens=9"), 1, "no --image-max-tokens")
    config = shutil.copytree("seeing", Path("copy")) / "preprocessor_config.json"
    assert call(*job, "-m", "copy").returncode == 0
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_mean": [0, 0, 0]}))
    assert_one_line_error(call(*job, "-m", "copy"), 1, "other files beside")


def test_a_job_goes_on_only_with_its_mmproj(call, tmp_path):
    (tmp_path / "hf").mkdir()
    save_vision_gguf(tmp_path)
    requests = write_requests(Path("in"), [{"prompt": "Hi"}])
    job = "batch", requests, "out", "-m", "model.gguf", "--max-tokens=1"
    assert call(*job).returncode == 0
    data = Path("mmproj.gguf").read_bytes()
    Path("mmproj.gguf").rename("eyes")
    assert call(*job, "--mmproj=eyes").returncode == 0
    assert_one_line_error(call(*job), 1, "its mmproj")
    Path("mmproj.gguf").write_bytes(data[:-2000] + bytes(2000))
    assert_one_line_error(call(*job), 1, "its mmproj")
