"""--lora and --use-lora."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support.adapters import save_adapter
from support.batch import numbered, records, write_requests
from support.command import assert_one_line_error
from support.tiny import user

import forerun

SAME = "--max-tokens=12", "--temperature=0", "--ignore-eos"
BOTH = "--lora", "a=one", "--lora", "b=two"


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_reference, tiny_folder):
    """The folder of two adapters, and what Python answers with each of them alone."""
    folder, answers = tmp_path_factory.mktemp("adapters"), {}
    for seed, name in enumerate(["one", "two", None]):
        if name:
            save_adapter(folder / name, tiny_reference, seed=seed, std=0.3)
        with forerun.load(tiny_folder, lora=name and folder / name) as model:
            answers[name] = model.generate(
                user("Hi"), max_tokens=12, temperature=0, ignore_eos=True
            )
    assert len({answer.text for answer in answers.values()}) == 3
    return folder, answers


@pytest.fixture
def says(made, tmp_path, tiny_folder):
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "base").symlink_to(tiny_folder)
    return {name: answer.text for name, answer in made[1].items()}


@pytest.mark.parametrize(
    ("flags", "adapter"),
    [
        (["--lora", "one"], "one"),
        (["--lora", "a=two"], "two"),
        (["--lora", "lr=0.1"], "two"),
        ([*BOTH, "--use-lora", "b"], "two"),
        (BOTH, None),
    ],
)
def test_which_adapter_answers(call, says, flags, adapter):
    Path("lr=0.1").symlink_to("two")
    done = call("run", "base", "Hi", "-q", *SAME, *flags)
    assert done.stdout == says[adapter] + "\n"
    assert ("base model runs; --use-lora takes a or b" in done.stderr) == (adapter is None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora=one", "--lora=two"], "give each of several a name"),
        (["--lora=a=one", "--lora=two"], "give each of several a name"),
        (["--lora=a=one", "--lora=a=two"], "two adapters are named a"),
        (["--lora=a="], "NAME=SOURCE"),
        ([*BOTH, "--use-lora=c"], "choose a or b"),
        (["--use-lora=c"], "--lora c=SOURCE"),
    ],
)
def test_wrong_usage_is_refused_before_the_model_is_looked_for(call, flags, words):
    assert_one_line_error(call("generate", "Hi", "-m", "./absent", *flags), 2, words)


@pytest.mark.parametrize("written", ['{ a = "../one", b = "../two" }', '["a=../one", "b=../two"]'])
def test_presets(call, says, monkeypatch, written):
    Path("config").mkdir()
    text = f'[presets.p]\nsource = "../base"\noptions.lora = {written}\nsettings.lora = "b"\n'
    Path("config/file").write_text(text)
    monkeypatch.setenv("FORERUN_CONFIG", "config/file")
    for flags, adapter in ([], "two"), (["--use-lora=a"], "one"), (["--lora=one"], "one"):
        assert call("run", "p", "Hi", *SAME, *flags).stdout == says[adapter] + "\n"
    assert_one_line_error(call("run", "p", "Hi", "--lora=a"), 2, "--use-lora a")
    Path("config/file").write_text(text.replace('lora = "b"', 'lora = "c"'))
    assert_one_line_error(call("run", "p", "Hi"), 1, "[presets.p]", "choose a or b")


def test_chat(call, says, tiny_folder):
    steps = ["/set lora a", "/set lora c", "/unset lora", "/set lora b", f"/model {tiny_folder}"]
    lines = "".join(f"{step}\n/reset\nHi\n" for step in steps)
    done = call("chat", "-m", "base", *BOTH, *SAME, stdin=lines)
    assert done.stdout == "".join(says[name] + "\n" for name in ("one", "one", None, "two", None))
    for words in "/set lora takes a or b", "no adapter is named 'c'", "--lora stays with base":
        assert words in done.stderr


def test_eval_and_bench(call, says, monkeypatch):
    Path("text").write_text("Some words to predict.")
    done = call("eval", "-m", "base", "--text=text", "--json", *BOTH, "--use-lora=b")
    with forerun.load("base", lora="two") as model:
        ids = model.tokenizer.encode("Some words to predict.")
        surprise = -sum(each.logprob for each in model.score(ids[:1], ids[1:])) / len(ids[1:])
    assert json.loads(done.stdout)["perplexity"] == pytest.approx(math.exp(surprise))

    generate, chosen = forerun.Model.generate, set()

    def watched(model, prompt, **settings):
        chosen.add(settings["lora"])
        return generate(model, prompt, **settings)

    monkeypatch.setattr(forerun.Model, "generate", watched)
    monkeypatch.setattr("forerun._cli.bench.read_bandwidth", lambda threads: 1e9)
    sizes = "--prompt-tokens=4", "--max-tokens=2", "--repeats=1"
    assert call("bench", "-m", "base", *sizes, "--lora=a=one").returncode == 0 and chosen == {"a"}


def test_batch_lines_choose(call, says):
    write_requests(Path("in"), [{"prompt": "Hi", "lora": name} for name in ("b", None, "x")])
    done = call("batch", "in", "out", "-m", "base", *BOTH, *SAME)
    two, base, unknown = records(Path("out"))
    assert (two["text"], base["text"]) == (says["two"], says[None]) and "'x'" in unknown["error"]
    assert "no request uses the adapter a" in done.stderr


def test_a_job_goes_on_only_with_its_adapter_and_base(call, says):
    def set_config(**values):
        config = Path("one/adapter_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | values))

    job = "batch", write_requests(Path("in"), numbered(2)), "out", *SAME
    shutil.copytree("base", "copy")
    set_config(base_model_name_or_path="copy")
    assert call(*job, "-m", "base", "--lora=one").returncode == 0
    assert call(*job, "-m", "one").returncode == 0
    for flags in ["-m", "base"], ["-m", "base", "--lora=two"]:
        assert_one_line_error(call(*job, *flags), 1, "another --lora")
    Path("copy/generation_config.json").write_text('{"top_k": 3}')
    assert_one_line_error(call(*job, "-m", "one"), 1, "another model")
    set_config(lora_alpha=9)
    assert_one_line_error(call(*job, "-m", "base", "--lora=one"), 1, "another --lora")
