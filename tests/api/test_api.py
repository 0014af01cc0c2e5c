"""Results, stats, bad input and a model's life."""

import asyncio
import dataclasses
import gc
import json
import math
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from scipy.special import log_softmax
from support.engine import assert_idle_without_leaks, loop_of, wait_until, watch_steps
from support.tiny import user

import forerun
from forerun._errors import setting_at_fault
from forerun._settings.generation import GenerationSettings
from forerun._settings.options import LoadOptions

LONG = {"ignore_eos": True, "max_tokens": 500, "speculate": "off"}


def test_a_real_answer(smollm2):
    result = smollm2.generate(user("What is the capital of France?"), temperature=0)
    assert "Paris" in result.text
    assert (result.finish_reason, result.tokens[-1], result.logprobs) == ("stop", 2, None)
    assert result.message == {"role": "assistant", "content": result.text}
    info = smollm2.info
    assert (info.family, info.parameters, info.context) == ("llama", 134_515_008, 8192)
    assert (info.backend, info.device, info.reproducible) == ("native", "cpu", True)


def test_stats_add_up(tiny):
    result = tiny.generate("abcdefgh", max_tokens=20, ignore_eos=True, speculate="off")
    s = result.stats
    assert (s.prompt_tokens, s.cached_tokens, s.generated_tokens, s.decode_passes) == (8, 0, 20, 19)
    assert (s.drafted_tokens, s.accepted_tokens) == (0, 0)
    assert min(s.load_ms, s.queue_ms, s.tokenize_ms, s.prefill_ms, s.decode_ms, s.sample_ms) > 0
    assert s.queue_ms + s.tokenize_ms + s.prefill_ms == pytest.approx(s.ttft_ms)
    assert s.ttft_ms + s.decode_ms == pytest.approx(s.total_ms)
    assert s.sample_ms < s.prefill_ms + s.decode_ms
    rates = 8000 / s.prefill_ms, 19_000 / s.decode_ms, 20_000 / s.total_ms
    assert (s.prefill_tps, s.decode_tps, s.total_tps) == pytest.approx(rates)
    single = tiny.generate("a", max_tokens=1).stats
    assert (single.decode_tps, single.decode_ms, single.decode_passes) == (None, 0, 0)


def test_the_json_form(tiny):
    result = tiny.generate("abc", max_tokens=3, logprobs=2, ignore_eos=True)
    form = result.to_dict()
    assert json.loads(json.dumps(form)) == form
    assert (form["tokens"], form["stats"]["generated_tokens"]) == (result.tokens, 3)
    assert form["logprobs"][0]["top"][1] == list(result.logprobs[0].top[1])


def test_seeds(tiny):
    def answer(seed):
        return tiny.generate("abc", seed=seed, temperature=2, max_tokens=20, ignore_eos=True)

    fresh = answer(None)
    assert answer(fresh.seed).tokens == fresh.tokens != answer(None).tokens
    assert answer(0).tokens == answer(0).tokens != answer(1).tokens
    assert answer(0).seed == 0


def test_logprobs_scores_and_logits_agree(tiny):
    prompt = list(range(10, 50))
    result = tiny.generate(prompt, max_tokens=150, ignore_eos=True, logprobs=3, top_k=4, seed=1)
    assert tiny.score(prompt, result.tokens, logprobs=3) == result.logprobs
    expected = log_softmax(tiny.logits(np.array(prompt + result.tokens))[39:-1], axis=-1)
    wanted = expected[np.arange(150), result.tokens]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(wanted, abs=1e-5)
    assert tiny.score(prompt, "") == []


def test_scoring_holds_few_rows_of_logits(tiny):
    steps = watch_steps(tiny)
    assert len(tiny.score("a", "b" * 590)) == 590
    assert max(span.read_rows for spans in steps for span in spans) <= 64


def test_the_context_is_never_exceeded(tiny_folder):
    model = forerun.load(tiny_folder, context=50)
    result = model.generate("a" * 45, ignore_eos=True, max_tokens=1000)
    assert (len(result.tokens), result.finish_reason) == (5, "length")
    assert len(model.logits([7] * 50)) == 50
    for call in (
        model.generate,
        model.stream,
        model.logits,
        lambda ids: model.score(ids[:9], ids[9:]),
    ):
        with pytest.raises(forerun.ContextLengthError, match=r"51 tokens.* 50; shorten") as caught:
            call([7] * 51)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.prompt_tokens, error.context) == (51, 50)
    with pytest.raises(forerun.ContextLengthError, match="no room for an answer"):
        model.generate([7] * 50)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [0, -1, 1.5, "3", True],
        "temperature": [-0.1, math.nan, math.inf, "hot"],
        "top_k": [-1, 2.5],
        "top_p": [-0.1, 1.1, math.nan],
        "min_p": [-0.1, 2, math.nan],
        "repetition_penalty": [0, -1, math.nan],
        "frequency_penalty": [math.nan, math.inf],
        "presence_penalty": [math.nan, -math.inf],
        "logit_bias": [{259: 1}, {-1: 1}, {"a": 1}, {1: math.nan}, {1: 101}, [1]],
        "seed": [1.5, 2**64, "1"],
        "stop": ["", [""], [1], 5],
        "ignore_eos": ["yes"],
        "logprobs": [-1, True],
        "chat_template_kwargs": [5, {"a": 1}],
        "speculate": ["always", "draft"],
        "lookahead": [(4, 1, 4), (-1, 5, 4), (4, 5, 0), (4, 5), 4, (10**6, 5, 4)],
        "accumulate_tokens": [0],
        "temprature": [1],
        "n": [2],
    }.items(),
)
def test_a_bad_setting_is_named(tiny, name, values):
    for value in values:
        for call in (tiny.generate, tiny.stream):
            with pytest.raises(forerun.SettingError, match=name):
                call("a", **{name: value})


def test_an_error_keeps_its_setting_through_pickling(tiny):
    with pytest.raises(forerun.SettingError) as caught:
        tiny.generate("a", top_p=2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.args) == (forerun.SettingError, caught.value.args)
    assert setting_at_fault(error) == "top_p"
    assert setting_at_fault(forerun.SettingError("top_p is only the first word")) is None


def test_settings_at_their_limits(tiny):
    greedy = tiny.generate("a", temperature=0, max_tokens=9).tokens
    for limit in ({"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert tiny.generate("a", max_tokens=9, **limit).tokens == greedy
    huge = {"top_k": 10**30, "logprobs": 10**30, "logit_bias": {"7": 100}, "seed": -1}
    result = tiny.generate("a", max_tokens=np.int64(1), **huge)
    assert (result.tokens, len(result.logprobs[0].top)) == ([7], 259)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5, 259], "token id 259 is out of range.*0 to 258"),
        ([-1], "token id -1"),
        ([2**70], "out of range"),
        ([1.5], "list with float"),
        (["a", "b"], "list with str"),
        (None, "not NoneType"),
        (b"ab", "not bytes"),
        ({"role": "user"}, "not dict"),
    ],
)
def test_a_bad_prompt(tiny, prompt, message):
    with pytest.raises(forerun.SettingError, match=message):
        tiny.generate(prompt)


def test_typed_keywords_match_the_declarations():
    for typed, declared in ((forerun.Settings, GenerationSettings), (forerun.Options, LoadOptions)):
        assert list(typed.__annotations__) == [field.name for field in dataclasses.fields(declared)]


def held_at_step(model, number):
    """Stops the engine before that step, until the event is set."""
    resume = threading.Event()
    steps = watch_steps(model, lambda spans: len(steps) < number or resume.wait(20))
    return steps, resume


def test_closing_a_stream_from_another_thread(tiny):
    steps, resume = held_at_step(tiny, 3)
    stream = tiny.stream("abc", **LONG)
    reader = threading.Thread(target=lambda: list(stream))
    reader.start()
    wait_until(lambda: len(steps) == 3)
    stream.close()
    reader.join()  # while the engine is still held
    resume.set()
    assert_idle_without_leaks(tiny)
    assert len(steps) == 3


def test_dropping_a_stream_cancels_it(tiny):
    steps, resume = held_at_step(tiny, 2)
    next(tiny.stream("abc", **LONG))
    resume.set()
    assert_idle_without_leaks(tiny)
    assert len(steps) <= 2


def test_a_cancelled_prefill_leaves_nothing_false_in_the_cache(tiny, tiny_folder):
    steps, resume = held_at_step(tiny, 2)
    prompt = list(range(3, 253)) * 2
    with tiny.stream(prompt):
        wait_until(lambda: len(steps) == 2)
    resume.set()
    settings = {"seed": 1, "max_tokens": 5, "logprobs": 0}
    result = tiny.generate(prompt, **settings)
    assert result.stats.cached_tokens == 256
    assert (
        result.logprobs
        == forerun.load(tiny_folder, quant="none").generate(prompt, **settings).logprobs
    )


def test_astream(tiny):
    async def collect(**settings):
        return [token async for chunk in tiny.astream("abc", **settings) for token in chunk.tokens]

    async def main():
        settings = [{"seed": seed, "max_tokens": 30} for seed in range(4)]
        answers = await asyncio.gather(*(collect(**each) for each in settings))
        assert answers == [tiny.generate("abc", **each).tokens for each in settings]

        steps, resume = held_at_step(tiny, 2)
        task = asyncio.create_task(collect(**LONG))
        await asyncio.to_thread(wait_until, lambda: len(steps) == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        resume.set()
        assert_idle_without_leaks(tiny)
        assert len(steps) == 2

    asyncio.run(main())


def test_a_task_that_is_cancelled_between_two_chunks(tiny):
    steps, resume = held_at_step(tiny, 2)
    stream = tiny.astream("abc", **LONG)

    async def read():
        async for _ in stream:
            asyncio.current_task().cancel()
            await asyncio.sleep(20)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())
    resume.set()
    assert_idle_without_leaks(tiny)
    assert len(steps) <= 2


def test_closing_a_model_ends_its_requests_and_frees_it(tiny):
    steps, resume = held_at_step(tiny, 2)
    backend, stream = weakref.ref(loop_of(tiny)._backend), tiny.stream("abc", **LONG)
    wait_until(lambda: len(steps) == 2)
    threading.Timer(0.05, resume.set).start()
    tiny.close()
    with pytest.raises(forerun.ForerunError, match="closed"):
        list(stream)
    with pytest.raises(forerun.ForerunError, match="closed"):
        tiny.generate("a")
    gc.collect()
    assert backend() is None


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_forked_child_raises_or_works(tiny_folder):
    script = """
import asyncio, os, sys, warnings, forerun
warnings.simplefilter("ignore")
model = forerun.load(sys.argv[1], threads=2)
expected = model.generate("a", seed=1, max_tokens=9).tokens
stream, astream = (start("a", ignore_eos=True) for start in (model.stream, model.astream))
if os.fork() == 0:
    for use in lambda: model.generate("a"), stream.__next__, lambda: asyncio.run(anext(astream)):
        try:
            use()
        except forerun.ForerunError as error:
            print(error)
    del model, stream, astream, use
    print(forerun.load(sys.argv[1]).generate("a", seed=1, max_tokens=9).tokens == expected)
    sys.exit()
print(os.wait()[1])
"""
    assert run_script(script, tiny_folder).splitlines() == [
        *["a model cannot be used after a fork; load it again in the child"] * 3,
        "True",
        "0",
    ]


def test_a_program_may_end_in_mid_stream_and_imports_nothing_heavy(tiny_folder):
    forerun.load(tiny_folder).close()
    script = """
import sys, forerun
stream = forerun.load(sys.argv[1]).stream("a", ignore_eos=True)
next(stream)
print(sorted({"torch", "numpy", "huggingface_hub", "asyncio"} & sys.modules.keys()))
"""
    assert run_script(script, tiny_folder) == "[]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep(tiny_folder):
    script = """
import glob, sys, time, forerun
model = forerun.load(sys.argv[1], threads=4)
model.generate("a" * 200, max_tokens=5)
for _ in range(3000):
    paths = glob.glob("/proc/self/task/*/stat")
    states = [open(path).read().rsplit(")")[1].split()[0] for path in paths]
    if len(states) >= 4 and states.count("R") == 1:
        print("asleep")
        break
    time.sleep(0.01)
"""
    forerun.load(tiny_folder).close()
    assert run_script(script, tiny_folder) == "asleep\n"
