"""Which guesses are taken from a draft head. The head here is scripted, and knows the text."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.drafters import ancestors, cpu, measured

from forerun._backends.protocol import Sample, Span
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.auto import AutoDrafter
from forerun._speculate.head_drafter import HEAD_RATES, HeadDrafter
from forerun._speculate.head_runner import HeadRunner
from forerun._speculate.ngram import NGRAM_RATES, NgramDrafter
from forerun._speculate.protocol import ASK_AGAIN, Budget

NOVEL = list(range(1000, 1600))
ON_CPU, FREE_ROWS = measured(cpu), measured(lambda rows: 1 + rows / 500)


class ScriptedHead:
    """`answer(position)` gives the guesses for that position of the text."""

    def __init__(self, answer):
        self.answer, self.calls, self._positions = answer, [], []

    def guess(self, rows, count):
        if all(row.parent < 0 for row in rows):
            self._positions = []
        self.calls.append(rows)
        at = [1 + (row.slot if row.parent < 0 else self._positions[row.parent]) for row in rows]
        self._positions += at
        return [self.answer(position)[:count] for position in at]


def runner_for(answer, short_list=range(5000)):
    head = ScriptedHead(answer)
    runner = HeadRunner(head, frozenset(short_list))
    runner.row_cost = lambda costs: 0.04
    return runner, head


def auto(runner):
    ngram = NgramDrafter(AcceptanceRates.for_model(NGRAM_RATES).for_request(), always=False)
    rates = AcceptanceRates.for_model(HEAD_RATES).for_request()
    return AutoDrafter(ngram, [HeadDrafter(runner, rates, ngram)])


def budget_for(text, costs, rows=1, depth=100, room=100):
    span = Span([[0]], len(text) - 1, text[-1:], Sample(SimpleNamespace()))
    return Budget(depth, 1000, costs, rows, rows, room, span=span)


def paths(drafter, runner, text, costs, **limits):
    budget = budget_for(text, costs, **limits)
    if (proposal := drafter.propose(text, budget)) is ASK_AGAIN:
        runner.guess()
        proposal = drafter.propose(text, budget)
    rows = range(len(proposal.draft.tokens) if proposal else 0)
    return [ancestors(proposal.draft, row) for row in rows]


def write(whole, start, runner, costs):
    """Returns how many rows were checked in each pass."""
    drafter, text, rows = auto(runner), whole[:start], []
    while len(text) < len(whole) - 30:
        found = paths(drafter, runner, text, costs)
        right = [len(path) for path in found if path == whole[len(text) :][: len(path)]]
        text += whole[len(text) :][: 1 + max(right, default=0)]
        rows.append(len(found))
    return rows


def test_a_sure_head_gives_a_chain_and_a_torn_one_gives_siblings():
    def first_draft(answer):
        runner, _ = runner_for(answer)
        return paths(auto(runner), runner, NOVEL[:10], ON_CPU)

    sure = first_draft(lambda at: [(NOVEL[at], 0.97), (1, 0.01)])
    assert len(sure) >= 2 and sure == [NOVEL[10 : 11 + i] for i in range(len(sure))]
    assert first_draft(lambda at: [(NOVEL[at], 0.5), (1, 0.46)])[:2] == [[NOVEL[10]], [1]]


def test_the_ngram_and_the_head_share_one_tree():
    text = [*range(40), 99, *range(20)]
    runner, _ = runner_for(lambda at: [(at - 41, 0.7), (77, 0.25)])
    found = paths(auto(runner), runner, text, FREE_ROWS)
    assert found.count([20]) == 1
    assert list(range(20, 32)) in found  # further than the head is ever run


def test_the_head_outvotes_a_weak_match_and_a_long_match_outvotes_the_head():
    def first_guess(text, chance):
        runner, _ = runner_for(lambda at: [(77, chance)])
        return paths(auto(runner), runner, text, ON_CPU)[0]

    assert first_guess([1, 2, 3, 4, 1], 0.9) == [77]
    assert first_guess([*range(60), 99, *range(40)], 0.4) == [40]


def test_a_head_that_is_right_saves_passes():
    runner, _ = runner_for(lambda at: [(NOVEL[at], 0.8)])
    assert len(write(NOVEL, 10, runner, ON_CPU)) < len(NOVEL) / 2.5


def test_a_head_that_keeps_missing_is_left_alone_and_tried_again_later():
    whole = list(range(1000, 2200))
    runner, head = runner_for(lambda at: [(whole[at] if at > 600 else 1, 0.8)])
    rows = write(whole, 10, runner, ON_CPU)
    assert sum(rows[300:550]) < 10
    assert 0 < sum(300 <= call[0].slot < 550 for call in head.calls) < 25
    assert min(rows[-20:]) >= 2


def test_a_full_batch_does_not_ask_the_head():
    runner, head = runner_for(lambda at: [(NOVEL[at], 0.5)])
    assert paths(auto(runner), runner, NOVEL[:10], ON_CPU, rows=16) == []
    assert not head.calls


def test_sequences_share_the_heads_passes():
    runner, head = runner_for(lambda at: [(NOVEL[at], 0.9)])
    waiting = [(auto(runner), NOVEL[:length]) for length in (10, 20, 30)]
    for drafter, text in waiting:
        assert drafter.propose(text, budget_for(text, FREE_ROWS)) is ASK_AGAIN
    runner.guess()
    assert [len(call) for call in head.calls[:3]] == [3, 3, 3]
    for drafter, text in waiting:
        draft = drafter.propose(text, budget_for(text, FREE_ROWS)).draft
        assert draft.tokens[:3] == NOVEL[len(text) :][:3]


def test_recent_tokens_that_the_short_list_lacks_are_scored_too():
    runner, head = runner_for(lambda at: [(1, 0.5)], short_list=range(10))
    paths(auto(runner), runner, [3, 700, 4, 800, 700, 5], ON_CPU)
    assert sorted(head.calls[0][0].extra_tokens) == [700, 800]


def test_guesses_that_nobody_came_back_for_are_not_proposed_later():
    """The loop does not ask again if other drafts have taken the last pages meanwhile."""
    runner, _ = runner_for(lambda at: [(NOVEL[at], 0.9)])
    drafter, text = auto(runner), NOVEL[:10]
    assert drafter.propose(text, budget_for(text, ON_CPU)) is ASK_AGAIN
    runner.guess()
    for _ in range(2):
        text.append(NOVEL[len(text)])
        assert paths(drafter, runner, text, ON_CPU)[0] == [NOVEL[len(text)]]


def test_a_failure_of_the_head_reaches_the_request():
    runner, _ = runner_for(lambda at: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        paths(auto(runner), runner, NOVEL[:10], ON_CPU)


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(0, 8), st.booleans())
def test_any_draft_is_a_tree_of_distinct_paths_within_the_budget(seed, depth, spare, cheap):
    rng = random.Random(seed)

    def answer(at):
        chances = sorted((rng.random() for _ in range(rng.randint(0, 4))), reverse=True)
        return list(zip(rng.choices(range(4), k=len(chances)), chances, strict=True))

    runner, _ = runner_for(answer)
    drafter, text = auto(runner), [0, 1]
    for _ in range(15):
        costs = FREE_ROWS if cheap else ON_CPU
        found = paths(drafter, runner, text, costs, depth=depth, room=depth + spare)
        assert len({*map(tuple, found)}) == len(found) <= depth + spare
        assert all(len(path) <= depth for path in found)
        assert all(len(path) == 1 or path[:-1] in found[:row] for row, path in enumerate(found))
        text += rng.choices(range(4), k=rng.randint(1, 3))
