"""Random mixes of drafters, batches, cache states and settings, beside plain decoding."""

import random

from hypothesis import strategies as st

import forerun
from forerun._backends.protocol import Interrupted
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks, loop_of, page_bytes_of

SCRIPTED = {"always right": 1.0, "always wrong": 0.0, "partly right": 0.7}
_SAMPLING = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0, 0.6, 1.5]), "max_tokens": st.integers(1, 70)},
    optional={
        "top_k": st.sampled_from([3, 40]),
        "top_p": st.just(0.9),
        "min_p": st.just(0.05),
        "repetition_penalty": st.sampled_from([0.7, 1.3]),
        "frequency_penalty": st.sampled_from([-0.5, 0.4]),
        "presence_penalty": st.just(0.6),
        "logit_bias": st.sampled_from([{2: 5}, {70: 9, 71: 9}]),
        "stop": st.sampled_from([["de", "x"], "ee"]),
        "ignore_eos": st.just(True),
    },
)
_REQUEST = st.fixed_dictionaries(
    {
        "shared": st.sampled_from([0, 5, 32, 64, 75, 240]),
        "own": st.integers(1, 40),
        "sampling": _SAMPLING,
        "drafter": st.sampled_from(["off", "auto", "ngram", "lookahead", "draft", *SCRIPTED]),
        "lookahead": st.tuples(st.integers(0, 6), st.integers(2, 6), st.integers(1, 5)),
        "accumulate_tokens": st.sampled_from([1, 1, 3, 8, 64]),
    }
)
SCENARIOS = st.fixed_dictionaries(
    {
        "waves": st.lists(st.lists(_REQUEST, min_size=1, max_size=5), min_size=1, max_size=3),
        "prefill_chunk": st.sampled_from([1, 7, 64, 512]),
        "prefix_cache": st.booleans(),
        "pages": st.sampled_from([None, 10, 13]),
        "context": st.sampled_from([300, 320]),
    }
)


INTERRUPTED_SCENARIOS = st.builds(
    lambda scenario, some: scenario | {"interruptions": some}, SCENARIOS, st.booleans()
)


def interrupt_some(model):
    """A few steps are given up. Those that sample nothing have by then changed all they would."""
    loop, chance, left = loop_of(model), random.Random(0), [6]

    def interrupt(backend):
        submit = backend.submit

        def unsure(spans):
            samples = any(span.sample for span in spans)
            ticket = None if samples else submit(spans)
            if left[0] and chance.random() < 0.1:
                left[0] -= 1
                raise Interrupted
            return submit(spans) if samples else ticket

        backend.submit = unsure

    interrupt(loop._backend)
    interrupt(loop._speculator.draft_model.backend)


def run_scenario(scenario, folder, draft_folder, common_options, busy_options):
    """Yields each result with plain decoding's. Later waves continue earlier texts."""
    common_options = common_options | {"context": scenario["context"]}
    plain = forerun.load(folder, threads=1, prefix_cache=False, **common_options)
    budget = scenario["pages"] and scenario["pages"] * page_bytes_of(plain)
    if budget and (state_bytes := loop_of(plain).cache.layout.state_bytes):
        budget = max(2 * budget, budget + state_bytes)
    busy = forerun.load(
        folder,
        draft_model=draft_folder,
        prefill_chunk=scenario["prefill_chunk"],
        prefix_cache=scenario["prefix_cache"],
        cache_bytes=budget,
        **common_options,
        **busy_options,
    )
    if scenario.get("interruptions"):
        interrupt_some(busy)
    scripted, usual = {}, loop_of(busy)._speculator.drafter
    use_drafter(busy, lambda settings, *more: scripted.get(settings.seed) or usual(settings, *more))

    text, seed = random.Random(0).choices(range(60, 80), k=240), 0
    with plain, busy:
        for wave in scenario["waves"]:
            requests, expected = [], []
            for request in wave:
                seed += 1
                own = random.Random(seed).choices(range(60, 80), k=request["own"])
                prompt, drafter = text[: request["shared"]] + own, request["drafter"]
                settings = request["sampling"] | {"seed": seed, "logprobs": 2}
                expected.append(plain.generate(prompt, speculate="off", **settings))
                whole = prompt + expected[-1].tokens
                if drafter in SCRIPTED:
                    scripted[seed] = ScriptedDrafter(
                        whole, SCRIPTED[drafter], 1 + seed * 5 % 13, seed % 2
                    )
                settings |= {key: request[key] for key in ("lookahead", "accumulate_tokens")}
                settings["speculate"] = "auto" if drafter in SCRIPTED else drafter
                requests.append(forerun.Request(prompt, **settings))
            yield from zip(busy.generate_batch(requests), expected, strict=True)
            assert_idle_without_leaks(busy)
            text = whole + text[len(whole) :]
