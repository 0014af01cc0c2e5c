"""A recurrent state cannot go back, so later requests go on from its snapshots."""

import random

import pytest
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks, loop_of, watch_steps
from support.families import family_model
from support.tiny import byte_tokenizer, save_model, user

import forerun
from forerun._backends.protocol import Interrupted

# As Qwen3.5's: the prompt opens a thought, and earlier answers lose theirs.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
SETTINGS = {"seed": 1, "max_tokens": 70, "ignore_eos": True, "logprobs": 1}
MOST_AGAIN = 32


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefg ", k=length - 2)).join("xy")


def ids(length, seed):
    return random.Random(seed).choices(range(60, 80), k=length)


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2"])
def folder(request, tmp_path_factory):
    byte_tokenizer(folder := tmp_path_factory.mktemp("hybrid"), THINKING)
    return save_model(folder, family_model(request.param, max_position_embeddings=9000))


class Client:
    """Checks each answer against a model with no cache, and counts what is read again."""

    def __init__(self, folder, **options):
        self.model = forerun.load(folder, **options)
        self.plain, self.texts = forerun.load(folder, prefix_cache=False), [[]]

    def ask(self, prompt, **settings):
        settings = SETTINGS | settings
        result = self.model.generate(prompt, **settings)
        assert result.logprobs == self.plain.generate(prompt, **settings).logprobs
        own = self.model.tokenizer.encode_chat(prompt) if isinstance(prompt[0], dict) else prompt
        known = max(common_length(own, earlier) for earlier in self.texts)
        self.texts.append(own + result.tokens)
        self.again = known - result.stats.cached_tokens
        return result


def common_length(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(map(len, (a, b)))
    )


def limit_slots(model, count):
    """Without shrinking the KV cache, as `cache_bytes` would."""
    states = loop_of(model).cache.states
    states.layout = states.layout._replace(states=count)


def system(seed=0):
    return [{"role": "system", "content": text(203, seed)}]


def answer(seed):
    return [{"role": "assistant", "content": text(90, seed)}]


def test_a_retry_an_edit_a_next_turn_and_a_new_chat(folder):
    client, chat = Client(folder), system() + user("A" + text(150, 1))
    client.ask(chat)
    for turn in range(2, 5):
        later = chat + answer(turn) + user("B" + text(150, turn))
        edited = later[:-1] + user("C" + text(150, turn))
        for prompt in chat, later, later, edited, system() + user(f"{turn}" + text(99, turn)):
            client.ask(prompt)
            assert client.again <= MOST_AGAIN
        chat = edited
    assert_idle_without_leaks(client.model)


def test_the_system_text_outlasts_a_chat_that_fills_every_slot(folder):
    state = loop_of(forerun.load(folder)).cache.layout.state_bytes
    client, chat = Client(folder, cache_bytes=1 << 24), system()
    limit_slots(client.model, 10)
    for turn in range(12):
        chat += user("A" + text(60, turn))
        client.ask(chat, max_tokens=30)
        assert client.again <= MOST_AGAIN
        chat += answer(turn)
    client.ask(system() + user("New"))
    assert client.again <= MOST_AGAIN
    assert loop_of(client.model).cache.states.resident_bytes == 10 * state


@pytest.mark.parametrize("settings", [{}, {"accumulate_tokens": 16}], ids=str)
@pytest.mark.parametrize("guessing", [False, True])
def test_a_text_goes_on_after_a_stop_that_the_state_ran_past(folder, settings, guessing):
    client, prompt = Client(folder), ids(100, 0)
    bias = {"logit_bias": dict.fromkeys(range(70, 90), 60), "temperature": 9}
    whole = client.plain.generate(prompt, **SETTINGS | bias | {"max_tokens": 150})
    if guessing:
        drafter = ScriptedDrafter(prompt + whole.tokens, 1.0, depth=13, tree=False)
        use_drafter(client.model, lambda *_: drafter)
    first = client.ask(prompt, **bias, **settings, stop=whole.text[101:105], max_tokens=150)
    assert len(first.tokens) == 105
    use_drafter(client.model, lambda *_: None)
    client.ask(prompt + first.tokens + ids(20, 1))
    assert client.again <= MOST_AGAIN + 8


@pytest.mark.parametrize(("chats", "slots"), [(4, 16), (6, 21), (3, 8)])
def test_chats_that_take_turns_each_keep_their_history(folder, chats, slots):
    client, histories = Client(folder), [system(number) for number in range(chats)]
    limit_slots(client.model, slots)
    for turn in range(6):
        for chat in histories:
            chat += user(text(100, turn))
            client.ask(chat, max_tokens=40)
            assert client.again < 600  # at most the last two exchanges, of a text of up to 1,400
            chat += answer(turn)


@pytest.mark.parametrize("slots", [4, 16])
def test_a_batch_with_more_requests_than_slots_keeps_what_they_share(folder, slots):
    with forerun.load(folder) as model:
        limit_slots(model, slots)
        prompts = [[*ids(600, 0), 80 + seed, *ids(50, seed)] for seed in range(40)]
        results = model.generate_batch(prompts, max_tokens=30, ignore_eos=True)
    assert sum(result.stats.cached_tokens < 500 for result in results) <= 2


@pytest.mark.parametrize(("changed", "most"), [(0, MOST_AGAIN), (30, MOST_AGAIN), (300, 300)])
def test_an_edit_near_the_end_of_a_long_message(folder, changed, most):
    client, message = Client(folder), text(1500, 1)
    client.ask(system() + user(message), max_tokens=2)
    client.ask(system() + user(message[: 1500 - changed] + "Other words."), max_tokens=2)
    assert client.again <= most


def test_prompts_that_parted_once_part_there_cheaply(folder):
    client = Client(folder)
    for seed in range(1, 4):
        client.ask([*ids(300, 0), 80 + seed, *ids(100, seed)], max_tokens=2)
    assert client.again <= MOST_AGAIN


def test_samples_of_one_prompt_share_its_prefill(folder):
    with forerun.load(folder) as model:
        steps = watch_steps(model)
        results = model.generate_batch([ids(300, 0)], n=5, seed=1, max_tokens=9, speculate="off")
    assert len(results) == 5
    assert sum(len(span.tokens) for step in steps for span in step) < 300 + 5 * MOST_AGAIN


def test_a_batch_reads_a_shared_start_once(folder):
    with forerun.load(folder) as model:
        prompts = [[*ids(300, 0), 80 + seed, *ids(50, seed)] for seed in range(4)]
        results = model.generate_batch(prompts, max_tokens=2)
    assert [result.stats.cached_tokens >= 300 - MOST_AGAIN for result in results[1:]] == [True] * 3


def test_a_long_text_has_a_grid_and_outlasts_many_short_ones(folder):
    client, long = Client(folder), ids(5000, 0)
    limit_slots(client.model, 12)
    client.ask(long, max_tokens=1)
    for seed in range(1, 60):
        client.model.generate(ids(40, seed), max_tokens=1)
    client.ask(long, max_tokens=1)
    assert client.again <= MOST_AGAIN
    assert client.ask([*long[:4500], 99], max_tokens=1).stats.cached_tokens == 4096


def test_a_step_that_fails_half_way_leaves_no_snapshot(folder):
    client, prompt = Client(folder, prefill_chunk=50), ids(400, 0)
    backend = loop_of(client.model)._backend
    submit, failures = backend.submit, [Interrupted(), RuntimeError("once")]

    def failing(spans):
        outcomes = submit(spans)
        if spans[0].start >= 200 and failures:
            raise failures.pop()
        return outcomes

    backend.submit = failing
    with pytest.raises(forerun.ForerunError, match="once"):
        client.model.generate(prompt)
    client.ask(prompt)
    assert_idle_without_leaks(client.model)


def test_a_cancelled_answer_keeps_its_state(folder):
    client, prompt = Client(folder), ids(100, 0)
    steps = watch_steps(client.model)
    tokens = []
    with client.model.stream(prompt, **SETTINGS | {"max_tokens": 8000}, speculate="off") as stream:
        while len(tokens) < 80:
            tokens += next(stream).tokens
    assert_idle_without_leaks(client.model)
    computed = steps[-1][0].start + 1
    whole = client.plain.generate(prompt, **SETTINGS | {"max_tokens": computed - 99}).tokens
    assert client.ask([*prompt, *whole, 99]).stats.cached_tokens == computed


def test_the_least_budget_has_one_state_and_says_what_is_too_little(folder):
    layout = loop_of(forerun.load(folder)).cache.layout
    least = layout.state_bytes + layout.groups[0].page_bytes
    with pytest.raises(forerun.SettingError, match=f"with a recurrent state takes {least} "):
        forerun.load(folder, cache_bytes=least - 1)
    with forerun.load(folder, cache_bytes=least, max_batch=2) as model:
        assert any("states for only 1 requests" in note for note in model.info.notes)
        assert len(model.generate_batch([ids(9, 0), ids(9, 1)], max_tokens=9)) == 2
        assert model.info.cache_bytes == least
