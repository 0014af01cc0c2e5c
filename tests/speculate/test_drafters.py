import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.drafters import ancestors, cpu, measured
from support.tiny import random_model, save_model, spaced_tokenizer, user

import forerun
from forerun._backends.protocol import Outcome
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.auto import AutoDrafter
from forerun._speculate.costs import PassCosts
from forerun._speculate.lookahead import LOOKAHEAD_RATES, LookaheadDrafter, NgramPool
from forerun._speculate.ngram import NGRAM_RATES, NgramDrafter
from forerun._speculate.protocol import Budget
from forerun._speculate.suffixes import SuffixIndex

TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=60)


def budget(costs=None, rows=1, depth=100):
    return Budget(depth, 1000, costs or PassCosts(), rows, rows)


@settings(max_examples=300)
@given(TEXTS)
def test_the_longest_suffix_against_a_plain_search(text):
    index = SuffixIndex()
    for size, token in enumerate(text, 1):
        index.append(token)
        digits = "".join(map(str, text[:size]))
        longest = max(n for n in range(size) if digits[size - n :] in digits[:-1])
        state, length = index.match()
        assert length == longest
        assert index.end[state] < size
        assert digits[: index.end[state]].endswith(digits[size - length :])


def test_the_index_grows_in_proportion():
    index = SuffixIndex()
    for token in random.Random(0).choices(range(3), k=20_000):
        index.append(token)
    assert len(index.follow) < 2 * 20_000
    assert sum(map(len, index.follow)) < 3 * 20_000


def test_ngram_follows_the_longest_match_even_into_a_loop():
    def guesses(text):
        drafter = NgramDrafter(AcceptanceRates.for_model(NGRAM_RATES), always=True)
        proposal = drafter.propose(text, budget(measured(lambda rows: 1), depth=3))
        return proposal and proposal.draft.tokens

    assert guesses([1, 2, 3, 4, 5, 6, 9, 3, 7, 7, 1, 2, 3]) == [4, 5, 6]
    assert guesses([8, 1, 2, 1, 2, 1, 2]) == [1, 2, 1]
    assert guesses([1, 2, 3]) is None


def test_costs_are_learnt_through_noise():
    costs = measured(cpu)
    for rows in (1, 2, 4, 6, 8, 32, 64):
        assert costs.relative(rows) == pytest.approx(cpu(rows), rel=0.15)


def passes_with_a_guess(seconds):
    """Out of 2,000, if a guess is checked whenever its row seems to cost under half a pass."""
    costs, guessed = PassCosts(), 0
    costs.record(1, 1.0)
    for number in range(2000):
        guessing = costs.relative(2) < 1.5
        costs.record(1 + guessing, seconds(number) if guessing else 1.0)
        guessed += guessing
    return guessed


def test_an_early_stall_does_not_end_guessing():
    assert passes_with_a_guess(lambda number: 5.0 if number < 3 else 1.1) > 1700


@pytest.mark.parametrize("length", [12, 24, 200])
def test_a_stall_does_not_raise_the_cost_of_a_size_in_regular_use(length):
    costs = PassCosts()
    for number in range(301 + length):
        rows = 2 if number % 30 else 1
        costs.record(rows, (1.1 if rows == 2 else 1.0) * (2 if number > 300 else 1))
        if number > 300:
            assert costs.relative(2) == pytest.approx(1.1)


def test_a_size_that_is_slow_is_seldom_tried_again():
    assert passes_with_a_guess(lambda number: 1.9) < 15


def auto_rows(text, within):
    ngram = NgramDrafter(AcceptanceRates.for_model(NGRAM_RATES), always=False)
    lookahead = LookaheadDrafter((4, 5, 4), AcceptanceRates.for_model(LOOKAHEAD_RATES))
    proposal = AutoDrafter(ngram, [lookahead]).propose(text, within)
    return (proposal.draft.guesses, proposal.draft.lookahead_rows) if proposal else (0, 0)


def test_auto_spends_rows_only_where_they_are_cheap():
    novel, copying = list(range(50)), [*range(50), *range(5)]
    on_cpu, on_gpu = measured(cpu), measured(lambda rows: 1 + rows / 500)
    assert auto_rows(novel, budget(on_cpu)) == (0, 0)
    assert auto_rows(novel, budget(on_gpu)) == (0, 15)
    assert 2 <= auto_rows(copying, budget(on_cpu))[0] < auto_rows(copying, budget(on_gpu))[0]
    assert auto_rows(copying, budget(on_cpu, rows=8)) == (0, 0)


def test_ngram_stops_guessing_where_it_keeps_missing():
    drafter, within = (
        NgramDrafter(AcceptanceRates.for_model(NGRAM_RATES).for_request(), always=False),
        budget(measured(cpu), 3),
    )
    text, proposals = [0], []
    for number in range(1, 100):
        text += [1000 + number, 1, 2, 3, 4]
        drafter.propose(text, within)
        text += [5000 + number, number + 10, 6000 + number, number + 10]
        proposals.append(drafter.propose(text, within))
    assert not any(proposals[-20:])


@given(st.lists(st.tuples(st.integers(0, 9), st.tuples(st.integers(0, 2), st.integers(0, 2)))))
def test_the_pool_keeps_the_most_recent_distinct_suffixes(additions):
    roomy, tight = NgramPool(2, per_key=3), NgramPool(2, per_key=3, most_tokens=10)
    for key, suffix in additions:
        roomy.add(key, suffix)
        tight.add(key, suffix)
        assert tight.after(key)[0] == suffix
    for key in range(10):
        newest_first = [suffix for k, suffix in reversed(additions) if k == key]
        assert roomy.after(key) == list(dict.fromkeys(newest_first))[:3]
    assert sum(len(tight.after(key)) for key in range(10)) <= 5
    with pytest.raises(ValueError, match="2 tokens"):
        roomy.add(0, (1, 2, 3))


@settings(max_examples=300)
@given(
    text=TEXTS,
    shape=st.tuples(st.integers(0, 5), st.integers(2, 6), st.integers(1, 5)),
    depth=st.integers(1, 7),
    rng=st.randoms(),
)
def test_no_pool_content_reaches_past_its_branch(text, shape, depth, rng):
    width, ngram, candidates = shape
    drafter = LookaheadDrafter(shape, AcceptanceRates.for_model(LOOKAHEAD_RATES))
    for _ in range(12):
        proposal = drafter.propose(text, budget(depth=depth))
        new = [rng.randint(0, 3) for _ in range(rng.randint(1, 3))]
        if proposal:
            draft, suffixes = proposal.draft, drafter._pool.after(text[-1])
            assert len(suffixes) <= candidates
            assert all(len(suffix) == ngram - 1 for suffix in suffixes)
            beginnings = {s[:n] for s in suffixes for n in range(1, min(depth, ngram - 1) + 1)}
            paths = [tuple(ancestors(draft, row)) for row in range(draft.guesses)]
            assert sorted(paths) == sorted(beginnings)
            assert draft.lookahead_rows == max(0, width * (ngram - 1) - 1)
            assert all(p < 0 or p >= draft.guesses for p in draft.parents[draft.guesses :])
            drafter.observe(
                Outcome(new, [], [rng.randint(0, 3) for _ in range(draft.lookahead_rows)], 0)
            )
        text = text + new


def test_branches_are_bounded_whatever_the_shape():
    drafter = LookaheadDrafter((0, 100, 400), AcceptanceRates.for_model(LOOKAHEAD_RATES))
    text = random.Random(0).choices(range(3), k=2000)
    assert len(drafter.propose(text, budget()).draft.tokens) == 256


def test_the_window_sees_harvests_and_shifts_as_described():
    drafter = LookaheadDrafter((3, 4, 2), AcceptanceRates.for_model(LOOKAHEAD_RATES))
    drafter._window = [[0, 1, 2], [10, 11, 12], [20, 21, 22]]
    draft = drafter.propose([99], budget()).draft
    assert [ancestors(draft, row) for row in (1, 5, 7)] == [[1, 2], [10, 20], [1, 2, 12, 22]]
    drafter.observe(Outcome([98], [], [0, 0, 0, 0, 0, 30, 31, 32], 0))
    assert [drafter._pool.after(key) for key in (99, 2)] == [[(10, 20, 30)], [(12, 22, 32)]]
    assert drafter.propose([99, 98], budget()).draft.tokens == [11, 12, 20, 21, 22, 30, 31, 32]


def test_the_window_finds_what_the_text_alone_does_not(smollm2):
    def tokens_a_pass(shape):
        chats = [
            user("How do vaccines work?"),
            user("Write a Python function that reverses a list."),
        ]
        results = smollm2.generate_batch(
            chats, temperature=0, max_tokens=100, speculate="lookahead", lookahead=shape
        )
        return sum(len(r.tokens) - 1 for r in results) / sum(r.stats.decode_passes for r in results)

    assert tokens_a_pass((4, 5, 4)) > max(1.2, tokens_a_pass((0, 5, 4)))


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_folder, tmp_path):
    spaced_tokenizer(tmp_path)
    save_model(tmp_path, random_model(vocab_size=268))
    with pytest.raises(forerun.ModelError, match=f"draft model {tmp_path} has another vocabulary"):
        forerun.load(tiny_folder, draft_model=tmp_path)


def test_a_draft_model_may_have_more_rows_and_a_shorter_context(tiny, tiny_folder, tmp_path):
    save_model(tmp_path, random_model(vocab_size=400, max_position_embeddings=30))
    model = forerun.load(tiny_folder, quant="none", draft_model=tmp_path)
    settings = {"seed": 1, "max_tokens": 60, "ignore_eos": True}
    result = model.generate("abc", speculate="draft", **settings)
    assert result.tokens == tiny.generate("abc", **settings).tokens
    assert result.stats.drafted_tokens > 0


def test_a_draft_model_may_have_fewer_rows(tiny_folder, tmp_path):
    model = forerun.load(
        save_model(tmp_path, random_model(vocab_size=400)), draft_model=tiny_folder
    )
    settings = {"seed": 1, "max_tokens": 30, "logit_bias": dict.fromkeys(range(259, 400), -100)}
    result = model.generate("abc", speculate="draft", **settings)
    assert result.tokens == model.generate("abc", speculate="off", **settings).tokens
    assert result.stats.device_syncs > result.stats.decode_passes + 1
