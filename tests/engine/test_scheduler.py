"""The scheduler and the cache manager, with no model: each slot holds the text that led to it."""

import random

import pytest
from support.pages import SIZE, Memory, layout_of

from forerun._cache.manager import CacheManager
from forerun._scheduler import Scheduler, Sequence

WINDOWS = [[None], [None], [None, 6], [1, None], [9], [5, None, 12]]


@pytest.mark.parametrize("seed", range(900))
def test_every_row_finds_its_own_past_in_its_pages(seed, monkeypatch):
    monkeypatch.setattr("forerun._cache.prefix_index._MOST_SCRAPS", [128, 4, 3][seed % 3])
    rng, windows = random.Random(seed), WINDOWS[seed // 3 % len(WINDOWS)]
    layout = layout_of(windows, rng.randint(5 if any(windows) else 8, 20), divided=seed % 4 == 0)
    memory = Memory(layout)
    cache = CacheManager(layout, memory)
    cache._margin = rng.choice([0, 3, 64])
    monkeypatch.setattr("forerun._cache.manager.SLACK", rng.choice([0, 4]))
    scheduler = Scheduler(
        cache, prefill_chunk=rng.choice([1, 3, 50]), most_running=rng.randint(1, 5)
    )
    longest = min(layout.tokens - 12, 60) if any(windows) else 20
    arrivals = [
        Sequence(
            [rng.randint(0, 8) // 8 if any(windows) else rng.randint(0, 4) // 4 for _ in range(n)],
            n + rng.randint(1, 12),
            rng.choice([b"", b"", b"private"]),
        )
        for n in rng.choices(range(1, longest + 1), k=25)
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
            assert start < stop
            memory.write(sequence.cache, sequence.tokens, start, stop)
        for sequence, start, stop, samples in works:
            memory.assert_readable(sequence.cache, sequence.tokens, start, stop)
            if samples:
                sequence.pending -= 1
                sequence.tokens.append(rng.randint(0, 4) // 4)
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
        assert memory.resident_bytes <= layout.budget
    else:
        pytest.fail("some sequence never finished")
    assert (cache.pool.held_bytes, cache.pool.lost_pages) == (0, 0)


def test_the_newest_steps_back_and_keeps_its_place_in_line():
    layout = layout_of([None], 3)
    scheduler = Scheduler(CacheManager(layout, Memory(layout)), prefill_chunk=50, most_running=9)
    old, new, last = (Sequence([token] * SIZE, 12) for token in range(3))
    for sequence in (old, new, last):
        scheduler.add(sequence)
    assert [work.sequence for work in scheduler.schedule(settled=True)] == [old, new]
    assert scheduler.schedule(settled=False) == []  # nothing is taken away while samples are unread
    for sequence in (old, new):
        sequence.pending -= 1
        sequence.tokens.append(9)
    assert [work.sequence for work in scheduler.schedule(settled=True)] == [old]
    assert list(scheduler.waiting) == [new, last]
