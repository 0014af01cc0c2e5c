"""Pictures in the engine: what is shared, what is encoded, and that the text never changes."""

import random
import threading

import pytest
import torch
from support.engine import (
    assert_idle_without_leaks,
    loop_of,
    page_bytes_of,
    wait_until,
    watch_steps,
)
from support.fake_vision import ROW_ID, load_seeing, noise, png, rows_of, showing
from support.heads import save_with_mtp
from support.scenarios import interrupt_some
from support.tiny import user
from support.vision import picture, save_vision_model

import forerun
from forerun._backends.protocol import Interrupted
from forerun._cache.prompt import PlacedPicture, SharedPrompt, Sharing
from forerun._engine import pictures

SETTINGS = {"max_tokens": 12, "seed": 1, "temperature": 0.8, "logprobs": 2, "ignore_eos": True}
WORDS = "Some words that fill more than a page, before the picture. "
A, B = png(9, 8, 1), png(9, 8, 2)
# Attention, a sliding window of 37 slots and a recurrent state, each with what its family has.
KINDS = {"llama": {}, "gemma3": {"bidirectional": True}, "qwen3_5": {"grid": True}}


class Gate:
    """Holds up each encoding until it is opened, or until the encoder is interrupted."""

    def __init__(self):
        self.begun, self.opened, self.interrupted = (threading.Event() for _ in range(3))

    def __call__(self, runner, image):
        self.begun.set()
        wait_until(lambda: self.opened.is_set() or runner._interrupted)
        if not self.opened.is_set():
            self.interrupted.set()
            raise Interrupted


def assert_all_released(model):
    assert_idle_without_leaks(model)
    assert not loop_of(model)._pictures._held and not loop_of(model)._held_up


@pytest.mark.parametrize("kind", [{}, {"bidirectional": True}, {"grid": True}], ids=str)
def test_rows_bounds_and_positions_are_as_in_transformers(tiny_folder, tiny_reference, kind):
    images, after = [noise(5, 3, 1), noise(2, 4, 2)], [70, 80, 90]
    chat = showing("One", images[0], "two", images[1], "three")
    with load_seeing(tiny_folder, quant="none", prefill_chunk=4, **kind) as model:
        ids = torch.tensor(model.tokenizer.encode_chat(chat) + after)
        scores = [score.logprob for score in model.score(chat, after)]
    is_row, slots = ids == ROW_ID, torch.arange(len(ids))
    sees, positions = slots[:, None] >= slots, slots.clone()
    if kind.get("bidirectional"):
        run = (~is_row).cumsum(0)
        sees |= (run[:, None] == run) & is_row[:, None] & is_row
    if kind.get("grid"):  # this model's rope has only the first axis
        for image, own in zip(images, slots[is_row].split([15, 8]), strict=True):
            positions[own] = int(positions[own[0]])
            positions[own[-1] + 1 :] += max(image.size) - len(own)
    with torch.no_grad():
        rows = tiny_reference.get_input_embeddings()(ids)
        rows[is_row] = torch.cat([torch.tensor(rows_of(image, 72)) for image in images])
        mask = torch.where(sees, 0.0, -torch.inf)[None, None]
        given = {"attention_mask": mask, "position_ids": positions[None]}
        logits = tiny_reference(inputs_embeds=rows[None], **given).logits[0]
    assert scores == pytest.approx(logits.log_softmax(-1)[[-4, -3, -2], after].tolist(), abs=0.02)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_only_the_same_picture_shares_work(block_folders, name, on_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    folder, options = block_folders(name), KINDS[name] | {"disk_cache_bytes": on_disk << 26}
    chats = [showing(WORDS, data, WORDS) for data in (A, B, A, B)]
    with load_seeing(folder, prefix_cache=False, **KINDS[name]) as plain:
        expected = [plain.generate(chat, **SETTINGS).logprobs for chat in chats[:2]] * 2
        ids = plain.tokenizer.encode_chat(chats[0])
        assert ids == plain.tokenizer.encode_chat(chats[1]) and expected[0] != expected[1]
    results, encoded = [], []
    for some in [[chat] for chat in chats] if on_disk else [chats]:
        with load_seeing(folder, **options) as model:
            results += [model.generate(chat, **SETTINGS) for chat in some]
            encoded += model.encoded
    assert [result.logprobs for result in results] == expected
    cached = [result.stats.cached_tokens for result in results]
    assert cached[1] <= ids.index(ROW_ID) and min(cached[2:]) >= len(ids) - 25
    assert len(encoded) == 2


def test_pictures_whose_first_keys_are_equal_part_before_their_rows():
    class Digest:
        def __init__(self, number):
            self.digest = number.to_bytes(4)

    first = {}
    for number in range(200_000):
        placed = PlacedPicture(Digest(number), (range(6, 7),), None, False)
        keys = SharedPrompt([5] * 7, Sharing(), 32, [placed]).keys
        if other := first.get(keys[6]):
            assert other[:2] == keys[:2] and other[:6] != keys[:6]
            return
        first[keys[6]] = keys
    pytest.fail("no two keys were equal")


def test_a_picture_is_encoded_once_whatever_words_come_before_it(tiny_folder):
    with load_seeing(tiny_folder) as model:
        chats = [showing(f"{number} {WORDS}", A, "and", A) for number in range(3)]
        model.generate_batch(chats[:2], n=3, **SETTINGS)
        assert model.generate(chats[2], **SETTINGS).stats.vision_ms == 0
        assert len(model.encoded) == 1
        assert_all_released(model)


def test_without_the_prefix_cache_no_rows_are_kept(tiny_folder):
    with load_seeing(tiny_folder, prefix_cache=False) as model:
        for count in 1, 2:
            model.generate_batch([showing(A)], n=3, **SETTINGS)
            assert len(model.encoded) == count
            assert_all_released(model)


@pytest.mark.parametrize(("room", "encodings"), [(0, 5), (2, 4), (3, 3)])
def test_the_latest_rows_are_kept_within_a_budget(tiny_folder, monkeypatch, room, encodings):
    monkeypatch.setattr(pictures, "_KEPT_BYTES", room * 9 * 8 * 72 * 4)
    with load_seeing(tiny_folder) as model:
        for number, seed in enumerate([1, 2, 3, 3, 2, 1]):
            model.generate(showing(f"{number} {WORDS}", png(9, 8, seed)), max_tokens=1)
        assert len(model.encoded) == encodings


def random_chat(chance):
    items = [WORDS[: chance.choice([0, 20, 59])]]
    for _ in range(chance.choice([0, 1, 1, 2])):
        size = chance.choice([(1, 1), (9, 4), (70, 1), (45, 2)])
        items += [png(*size, chance.randrange(2)), "abab" * chance.randrange(4)]
    return showing(*items, "?")


@pytest.mark.parametrize(
    ("name", "kind"),
    [*KINDS.items(), ("lfm2", {"bidirectional": True}), ("gemma3", {"grid": True})],
    ids=str,
)
@pytest.mark.parametrize("rounds", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_one_seed_gives_one_text(block_folders, tiny_folder, tmp_path, name, kind, rounds):
    folder, modes = block_folders(name), ["off", "auto", "ngram", "lookahead", "draft"]
    if name == "qwen3_5":
        save_with_mtp(folder := tmp_path, name)
        modes.append("head")
    chance = random.Random(rounds)
    plain = load_seeing(folder, context=384, threads=1, prefix_cache=False, **kind)
    state_bytes = loop_of(plain).cache.layout.state_bytes
    for number in range(rounds):
        tight = 11 * page_bytes_of(plain) + 2 * state_bytes
        tight = max(tight, 22 * page_bytes_of(plain)) if state_bytes else tight
        options = {"prefill_chunk": [7, 1, 64, 512][number % 4], "prefix_cache": number % 5 != 2}
        options |= {"cache_bytes": tight if number % 3 else None, "draft_model": tiny_folder}
        options |= {"threads": 1 + (number % 7 == 0)}
        with load_seeing(folder, context=384, **kind, **options) as busy:
            if number % 2:
                interrupt_some(busy)
            for _ in range(2):
                chats = [random_chat(chance) for _ in modes]
                settings = SETTINGS | {"max_tokens": 40, "temperature": chance.choice([0, 0.8])}
                pairs = zip(chats, modes, strict=True)
                requests = [forerun.Request(chat, speculate=mode) for chat, mode in pairs]
                results = busy.generate_batch(requests, n=2, **settings)
                expected = [
                    result
                    for chat in chats
                    for result in plain.generate_batch([chat], n=2, speculate="off", **settings)
                ]
                assert [r.logprobs for r in results] == [r.logprobs for r in expected]
                assert_all_released(busy)
    plain.close()


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4-a4b"])
def test_one_seed_gives_one_text_with_each_familys_encoder(tmp_path, name):
    save_vision_model(tmp_path, name)
    one, other = picture(60, 40), picture(40, 60, 1)
    chats = [showing(WORDS, one, "?"), showing(WORDS, other, one, "?"), showing(one, WORDS)]
    with forerun.load(tmp_path, threads=1, prefix_cache=False) as plain:
        expected = [plain.generate(chat, speculate="off", **SETTINGS).logprobs for chat in chats]
    with forerun.load(tmp_path, threads=2, prefill_chunk=7, draft_model=tmp_path) as busy:
        for mode in "draft", "lookahead":
            results = busy.generate_batch(chats, speculate=mode, **SETTINGS)
            assert [result.logprobs for result in results] == expected


def test_a_preempted_answer_gets_its_pictures_again(tiny_folder):
    chats, settings = [showing(png(9, 8, n)) for n in range(2)], SETTINGS | {"max_tokens": 200}
    settings |= {"speculate": "off"}
    with load_seeing(tiny_folder, prefix_cache=False, bidirectional=True) as plain:
        expected = [plain.generate(chat, **settings).logprobs for chat in chats]
        options = {"cache_bytes": 10 * page_bytes_of(plain), "prefix_cache": False}
    with load_seeing(tiny_folder, bidirectional=True, **options) as model:
        # The first picture's rows wait for the second's, so that both answers begin.
        held = loop_of(model)._pictures._held
        watch_steps(model, lambda spans: wait_until(lambda: all(e.size for e in held.values())))
        assert [result.logprobs for result in model.generate_batch(chats, **settings)] == expected
        assert len(model.encoded) > 2
        assert_all_released(model)


@pytest.mark.parametrize("chunk", [5, 512])
def test_a_whole_run_in_a_tiny_cache_ends_or_is_refused(block_folders, chunk):
    folder, chats = block_folders("gemma3"), [showing(WORDS, png(100, 1, n)) for n in range(2)]
    settings, outcomes = SETTINGS | {"max_tokens": 100, "speculate": "off"}, set()
    with load_seeing(folder, bidirectional=True) as plain:
        expected = [plain.generate(chat, **settings).tokens for chat in chats]
        page = page_bytes_of(plain)
    for quarters in range(14, 33, 3):
        options = {"cache_bytes": quarters * page // 4, "prefill_chunk": chunk}
        with load_seeing(folder, bidirectional=True, **options) as model:
            results = model.generate_batch(chats, return_errors=True, **settings)
            assert_all_released(model)
        for result, tokens in zip(results, expected, strict=True):
            if isinstance(result, forerun.ForerunError):
                assert "raise cache_bytes" in str(result)
                outcomes.add("at once" in str(result) and "refused")
            else:
                assert result.tokens == tokens[: len(result.tokens)]
                outcomes.add("ended")
    assert outcomes >= {"refused", "ended"}


def test_a_recurrent_model_goes_on_after_a_picture_in_the_next_turn(block_folders):
    system = [{"role": "system", "content": WORDS * 2}]
    first = system + showing(A, WORDS)
    with load_seeing(block_folders("qwen3_5"), grid=True) as model:
        length = model.generate(first, **SETTINGS).stats.prompt_tokens
        second = [*first, {"role": "assistant", "content": "Yes"}, *showing(B, "And this?")]
        assert model.generate(second, **SETTINGS).stats.cached_tokens >= length - 25
        other = system + showing(B, WORDS)
        assert model.generate(other, **SETTINGS).stats.cached_tokens >= 2 * len(WORDS)


def test_other_answers_go_on_while_a_picture_is_encoded(tiny_folder):
    with load_seeing(tiny_folder, on_encode=(gate := Gate())) as model:
        gate.opened.set()
        known = model.generate(showing("Other words", B), **SETTINGS)
        gate.opened.clear()
        gate.begun.clear()
        with model.stream(showing(WORDS, A), **SETTINGS) as waiting:
            first = threading.Thread(target=next, args=[iter(waiting)])
            first.start()
            assert gate.begun.wait(30)
            assert len(model.generate(user(WORDS), **SETTINGS).tokens) == 12
            assert model.generate(showing("Other words", B), **SETTINGS).tokens == known.tokens
            assert first.is_alive()
            gate.opened.set()
            first.join()
        assert_all_released(model)


def test_the_last_request_to_cancel_ends_the_encoding(tiny_folder):
    with load_seeing(tiny_folder, on_encode=(gate := Gate())) as model:
        runtime = model._runtime
        one, two = (runtime.generation([showing(w, A)], SETTINGS) for w in ("One", "Two"))
        one.start()
        two.start()
        wait_until(lambda: len(loop_of(model)._held_up) == 2 and gate.begun.is_set())
        one.cancel()
        wait_until(lambda: len(loop_of(model).jobs) == 1)
        assert not gate.interrupted.is_set() and len(model.encoded) == 1
        two.cancel()
        assert gate.interrupted.wait(30)
        assert_all_released(model)
        gate.opened.set()
        assert len(model.generate(showing("One", A), **SETTINGS).tokens) == 12


def test_closing_the_model_ends_the_encoding(tiny_folder):
    model = load_seeing(tiny_folder, on_encode=(gate := Gate()))
    closer = threading.Thread(target=lambda: gate.begun.wait(30) and model.close())
    closer.start()
    with pytest.raises(forerun.ForerunError, match="closed during this request"):
        model.generate(showing(A, B), **SETTINGS)
    closer.join()
    assert gate.interrupted.is_set() and len(model.encoded) == 1


@pytest.mark.parametrize("name", KINDS)
def test_a_damaged_picture_fails_only_its_requests(block_folders, name):
    cut = png(9, 8, 3)[:-100]
    chats = [showing(WORDS, A, cut), showing(WORDS, A), user("Hi") + showing(cut), user(WORDS)]
    with load_seeing(block_folders(name), **KINDS[name]) as model:
        results = model.generate_batch(chats, return_errors=True, **SETTINGS)
        assert_all_released(model)
    assert str(results[0]).startswith("picture 2 (in message 0) is damaged or cut short")
    assert str(results[2]).startswith("picture 1 (in message 1) is damaged or cut short")
    assert type(results[0]) is forerun.SettingError
    with load_seeing(block_folders(name), **KINDS[name]) as model:
        expected = model.generate_batch(chats[1::2], **SETTINGS)
    assert [r.logprobs for r in results[1::2]] == [r.logprobs for r in expected]


def test_the_phases_add_up(tiny_folder):
    with load_seeing(tiny_folder) as model:
        chats = showing(A), showing(A), user("Hi")
        stats = [model.generate(chat, **SETTINGS).stats for chat in chats]
    assert [each.vision_ms > 0 for each in stats] == [True, False, False]
    for s in stats:
        assert s.queue_ms + s.tokenize_ms + s.vision_ms + s.prefill_ms == pytest.approx(s.ttft_ms)


@pytest.mark.slow
def test_the_real_encoder_takes_turns_with_an_answer_and_can_be_cancelled():
    with forerun.load("HuggingFaceTB/SmolVLM-256M-Instruct", threads=2) as model:
        encoder = loop_of(model)._pictures
        with model._runtime.generation([showing(png(64, 64))], SETTINGS):  # of 17 tiles
            wait_until(lambda: encoder._engine.load() == (1, 0))
            (encoded,) = encoder._held.values()
            assert len(model.generate(user("Hi"), **SETTINGS).tokens) == 12
            assert encoded.result is None
        wait_until(lambda: encoder._engine.load() == (0, 0))
        assert encoded.result is None
        assert_all_released(model)
