"""The scheduler and the pages, with no model: each slot holds the text that led to it."""

import random

import pytest

from forerun._engine.scheduler import Scheduler, Sequence
from forerun._paging import Pages

SIZE = 4


@pytest.mark.parametrize("seed", range(300))
def test_every_row_finds_its_own_past_in_its_pages(seed, monkeypatch):
    monkeypatch.setattr("forerun._paging._MOST_SIBLINGS", [128, 2, 1][seed % 3])
    rng = random.Random(seed)
    count = rng.randint(8, 20)
    memory = [[None] * SIZE for _ in range(count)]
    pages = Pages(count, SIZE, lambda source, target: memory.__setitem__(target, memory[source][:]))
    scheduler = Scheduler(
        pages, prefill_chunk=rng.choice([1, 3, 50]), most_running=rng.randint(1, 5)
    )
    arrivals = [
        Sequence(
            [rng.randint(0, 4) // 4 for _ in range(length)],
            length + rng.randint(1, 12),
            rng.choice([None, None, 1]),
        )
        for length in rng.choices(range(1, 21), k=25)
    ]
    for _ in range(20_000):
        if arrivals and rng.random() < 0.3:
            scheduler.add(arrivals.pop())
        present = [*scheduler.running, *scheduler.waiting]
        if not present and not arrivals:
            break
        if present and rng.random() < 0.02:
            scheduler.remove(rng.choice(present))
        works = scheduler.schedule(settled=True)
        assert works or not (scheduler.running or scheduler.waiting)
        for sequence, start, stop, _ in works:
            for at in range(start, stop):
                memory[sequence.pages[at // SIZE]][at % SIZE] = sequence.tokens[: at + 1]
        for sequence, _, stop, samples in works:
            past = [memory[sequence.pages[at // SIZE]][at % SIZE] for at in range(stop)]
            assert past == [sequence.tokens[: at + 1] for at in range(stop)]
            if samples:
                sequence.pending -= 1
                sequence.tokens.append(rng.randint(0, 4) // 4)
                if rng.random() < 0.5:
                    scheduler.share(sequence)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
    else:
        pytest.fail("some sequence never finished")
    assert (pages.available, pages.unaccounted) == (count, 0)


def test_ever_new_prompts_take_no_more_pages_and_one_in_use_stays():
    pages, used = Pages(10_000, SIZE, lambda *_: None), set()
    for number in range(1000):
        for tokens in [number + 10] * SIZE, [1] * SIZE:
            held, known = pages.claim(None, tokens, SIZE)
            assert known == (SIZE if tokens[0] == 1 and number else 0)
            used.update(held)
            pages.keep(None, held, tokens)
            pages.release(held)
    assert len(used) < 200


def test_the_newest_steps_back_and_keeps_its_place_in_line():
    scheduler = Scheduler(Pages(3, SIZE, lambda *_: None), prefill_chunk=50, most_running=9)
    old, new, last = (Sequence([token] * 4, 12) for token in range(3))
    for sequence in (old, new, last):
        scheduler.add(sequence)
    assert [work.sequence for work in scheduler.schedule(settled=True)] == [old, new]
    assert scheduler.schedule(settled=False) == []  # nothing is taken away while samples are unread
    for sequence in (old, new):
        sequence.pending -= 1
        sequence.tokens.append(9)
    assert [work.sequence for work in scheduler.schedule(settled=True)] == [old]
    assert list(scheduler.waiting) == [new, last]
