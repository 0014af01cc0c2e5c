"""Float exports of one tiny model, behind the usual API and command line."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax
from support.command import assert_one_line_error, forerun_command
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks
from support.exports import FILTERS, PENALTIES, agreement, export
from support.oracle import greedy_loop, reference_logits
from support.tiny import user

import forerun

pytestmark = pytest.mark.slow

CONTEXT = 300
KINDS = ["logits.onnx", "sampler.onnx", "logits.pte", "sampler.pte"]
WITH_LOGITS = [kind for kind in KINDS if kind != "sampler.onnx"]
TEXT = np.random.default_rng(0).integers(3, 259, 200).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("exports")

    def file(kind):
        flags = ["--include-sampler"] if kind.startswith("sampler") else []
        if not (folder / kind).exists():
            export(folder / kind, tiny_folder, f"--context={CONTEXT}", *flags)
        return folder / kind

    return file


@pytest.fixture
def model(files, kind):
    with forerun.load(files(kind)) as model:
        yield model


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_with_all_penalties_over_requests_in_a_row(model, tiny, tiny_reference):
    settings = GREEDY | PENALTIES | {"max_tokens": 40}
    # The second shares a beginning with the first, so part of its prompt is never run.
    for prompt in TEXT[:150], TEXT[:90] + TEXT[:9], TEXT[::-9]:
        ours = model.generate(prompt, **settings).tokens
        assert ours == greedy_loop(tiny_reference, prompt, 40, **PENALTIES)
        assert ours != model.generate(prompt, **GREEDY, max_tokens=40).tokens
        agreement(tiny_reference, prompt, settings, ours, tiny.generate(prompt, **settings).tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_seeded_samples_with_every_filter_are_the_native_backends(model, tiny):
    """A filter's edge is a near-tie too, and no oracle can place it; so most must agree whole."""
    settings = FILTERS | PENALTIES | {"max_tokens": 20, "ignore_eos": True, "logit_bias": {70: 3}}
    pairs = [
        [m.generate(TEXT[: 5 + seed], seed=seed, **settings).tokens for m in (model, tiny)]
        for seed in range(20)
    ]
    assert sum(ours == native for ours, native in pairs) >= 16
    assert len({tuple(ours) for ours, _ in pairs}) == 20


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("right", [1.0, 0.7, 0.0])
def test_guesses_change_no_token(model, kind, right):
    settings = FILTERS | PENALTIES | {"seed": 5, "ignore_eos": True}  # to the end of the context
    plain = model.generate(TEXT, speculate="off", **settings)
    assert len(plain.tokens) == CONTEXT - len(TEXT)
    whole = TEXT + plain.tokens
    use_drafter(model, lambda *_: ScriptedDrafter(whole, right, 5, tree=kind.endswith("onnx")))
    guessed = model.generate(TEXT, **settings | {"max_tokens": 80})
    assert guessed.tokens == plain.tokens[:80]
    assert (guessed.stats.accepted_tokens > 20) == (right > 0)
    again = model.generate(whole[:-10], **GREEDY, speculate="off")
    assert again.stats.cached_tokens >= len(TEXT) + 70
    with forerun.load(model.info.source) as fresh:
        assert again.tokens == fresh.generate(whole[:-10], **GREEDY, speculate="off").tokens
    assert_idle_without_leaks(model)


@pytest.mark.parametrize(
    ("kind", "speculate"),
    [(kind, mode) for kind in KINDS for mode in ("auto", "ngram", "draft")]
    + [(kind, "lookahead") for kind in KINDS[:2]],
)
def test_each_drafter_runs_to_the_end_of_the_context(files, tiny_folder, kind, speculate):
    settings = GREEDY | {"logit_bias": {70: 40, 71: 40}}  # so that the text repeats itself
    with forerun.load(files(kind), draft_model=tiny_folder) as model:
        plain = model.generate(TEXT[:150], speculate="off", **settings)
        guessed = model.generate(TEXT[:150], speculate=speculate, **settings)
    assert guessed.tokens == plain.tokens
    assert guessed.stats.accepted_tokens > 10 or speculate == "auto"


@pytest.mark.parametrize("kind", KINDS)
def test_constraints_streams_and_stats(model, tiny):
    settings = {"regex": "[a-f]{12}-[0-9]{5}", "seed": 1, "accumulate_tokens": 4}
    chunks = list(model.stream(user("Hello"), **settings))
    text, stats = "".join(chunk.text for chunk in chunks), chunks[-1].stats
    assert re.fullmatch(settings["regex"], text)
    assert text == tiny.generate(user("Hello"), **settings).text
    assert len(chunks) > 2
    assert (stats.prompt_tokens, stats.generated_tokens) == (24, 18)
    grouped = model.generate(
        TEXT[:9], **GREEDY, max_tokens=20, accumulate_tokens=8, speculate="off"
    )
    assert grouped.tokens == model.generate(TEXT[:9], **GREEDY, max_tokens=20).tokens


@pytest.mark.parametrize("kind", KINDS)
def test_requests_take_turns_and_a_cancelled_one_leaves_nothing_behind(model):
    settings = PENALTIES | {"seed": 3, "max_tokens": 15}
    prompts = [TEXT[:40], TEXT[:10], TEXT[50:70]]
    alone = [model.generate(prompt, **settings).tokens for prompt in prompts]
    with model.stream(TEXT[:40], ignore_eos=True, **PENALTIES) as stream:
        next(stream)
    assert [
        result.tokens for result in model.generate_batch(prompts, n=2, **settings)[::2]
    ] == alone
    assert "batching" in model.info.notes[0]


@pytest.mark.parametrize("kind", WITH_LOGITS)
def test_logits_scores_and_logprobs_against_transformers(model, tiny_reference):
    expected = reference_logits(tiny_reference, TEXT)
    np.testing.assert_allclose(model.logits(TEXT), expected, atol=2e-3)
    logprobs = log_softmax(expected, -1)
    scores = [entry.logprob for entry in model.score(TEXT[:140], TEXT[140:])]
    np.testing.assert_allclose(scores, logprobs[range(139, 199), TEXT[140:]], atol=2e-3)
    (entry,) = model.generate(TEXT, max_tokens=1, logprobs=3, seed=0).logprobs
    assert entry.logprob == pytest.approx(logprobs[-1, entry.token], abs=2e-3)
    assert [token for token, _ in entry.top] == np.argsort(-logprobs[-1])[:3].tolist()


@pytest.mark.parametrize("kind", ["sampler.onnx"])
def test_a_graph_that_returns_ids_refuses_what_needs_logits(model):
    for name, call in {
        "logprobs": lambda: model.generate("a", logprobs=0),
        "scoring": lambda: model.score("a", "b"),
        "logits": lambda: model.logits([5]),
    }.items():
        with pytest.raises(forerun.SettingError, match=f"^{name} .*without --include-sampler"):
            call()


@pytest.mark.parametrize("kind", ["logits.pte"])
@pytest.mark.parametrize("settings", [{"speculate": "lookahead"}, {"lookahead": (3, 3, 3)}])
def test_a_pte_refuses_trees_by_name(model, settings):
    with pytest.raises(forerun.SettingError, match=r"^lookahead .*tree"):
        model.generate("a", **settings)


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_what_was_fixed_at_export(files, model, tiny, kind):
    info = model.info
    assert (info.family, info.parameters) == ("llama", tiny.info.parameters)
    assert (info.context, info.reproducible) == (CONTEXT, False)
    assert info.backend == {"onnx": "onnx", "pte": "executorch"}[kind.partition(".")[2]]
    with pytest.raises(forerun.ContextLengthError, match="export the model again"):
        model.generate(TEXT * 2)
    for options in {"context": CONTEXT + 1}, {"quant": "q4"}:
        with pytest.raises(forerun.SettingError, match="export it again"):
            forerun.load(files(kind), **options)
    with pytest.raises(forerun.SettingError, match=r"native backend.*leave kv_cache out"):
        forerun.load(files(kind), kv_cache="q8")
    if kind.endswith("pte"):
        with pytest.raises(forerun.SettingError, match="close that first"):
            forerun.load(files(kind), threads=info.threads + 1)
    model.close()
    options = {"context": 20, "quant": "none", "prefill_chunk": 3, "threads": info.threads + 1}
    with forerun.load(files(kind), **options) as short:
        assert short.info.threads == info.threads + 1
        assert (
            short.generate(TEXT[:8], **GREEDY).tokens
            == tiny.generate(TEXT[:8], **GREEDY).tokens[:12]
        )


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_the_command_line(files, tiny_folder, kind):
    flags = "Hello", "--temperature=0", "--max-tokens=12"
    done = forerun_command("generate", "-m", files(kind), *flags)
    native = forerun_command("generate", "-m", tiny_folder, "--quant=none", *flags)
    assert (done.returncode, done.stdout) == (0, native.stdout), done.stderr
    assert done.stderr.split()[0] == "load"  # and none of the runtime's own chatter
    facts = json.loads(forerun_command("info", files(kind), "--json").stdout)
    assert (facts["context"], facts["layers"], facts["chat_template"]) == (CONTEXT, 2, True)


def test_a_changed_or_missing_template_is_told(files, tmp_path):
    for name in "logits.onnx", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(files("logits.onnx").with_name(name), tmp_path)
    with forerun.load(tmp_path) as model, pytest.raises(forerun.ModelError, match="not beside it"):
        model.generate(user("a"))
    (template := tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with forerun.load(tmp_path) as model:
        assert "not as exported" in model.info.notes[-1]
        assert model.generate(user("ab"), max_tokens=1).stats.prompt_tokens == 2
    with forerun.load(files("logits.onnx")) as model:
        assert not any("as exported" in note for note in model.info.notes)

    job = "batch", "-", tmp_path / "out.jsonl", "-m", tmp_path, "--max-tokens=2"
    assert forerun_command(*job, input=b'{"prompt": "a"}').returncode == 0
    template.write_text("! {{ messages[0].content }}")
    assert_one_line_error(forerun_command(*job, input=b'{"prompt": "a"}'), 1, "model")


def test_an_onnx_file_runs_without_torch(files, tiny):
    script = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnxscript=None); import forerun;"
        "print(forerun.load(sys.argv[1]).generate([9, 8], seed=1, max_tokens=9).tokens)"
    )
    command = [sys.executable, "-c", script, files("sampler.onnx")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"{tiny.generate([9, 8], seed=1, max_tokens=9).tokens}\n", done.stderr


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_a_moved_or_damaged_file(files, tiny_folder, tmp_path, kind):
    copy = shutil.copy(files(kind), tmp_path / f"my modèle.{kind.partition('.')[2].upper()}")
    with pytest.raises(forerun.ModelError, match="--tokenizer"):
        forerun.load(copy)
    with forerun.load(tmp_path, tokenizer=tiny_folder) as model:  # a folder with one export
        assert len(model.generate("a", **GREEDY, max_tokens=3).tokens) == 3
    for size in copy.stat().st_size // 2, 20, 0:
        os.truncate(copy, size)
        assert_one_line_error(forerun_command("generate", "a", "-m", copy), 1, copy.name, "again")
