"""What the cache manager keeps, and what it finds again."""

import random

import pytest
from support.pages import SIZE, Memory, layout_of

from forerun._cache.manager import CacheManager, SequenceCache


def manager_of(windows, pages):
    layout = layout_of(windows, pages)
    memory = Memory(layout)
    cache = CacheManager(layout, memory)
    cache._margin = 0
    return cache, memory


def run(cache, memory, tokens, checkpoints=(), salt=b""):
    """Computes a text a page at a time. Returns how much of it was known."""
    own = SequenceCache(salt, checkpoints)
    start = known = cache.claim(own, tokens, len(tokens), len(tokens))
    while start < len(tokens):
        stop = min(len(tokens), start + SIZE)
        cache.advance(own, start)
        assert cache.extend(own, stop)
        memory.write(own, tokens, start, stop)
        memory.assert_readable(own, tokens, start, stop)
        start = stop
    cache.keep(own, tokens, len(tokens))
    cache.release(own)
    return known


def test_ever_new_short_prompts_take_no_more_pages_and_one_in_use_stays():
    cache, memory = manager_of([None], 10_000)
    for number in range(1000):
        assert run(cache, memory, [number + 10] * SIZE) == 0
        assert run(cache, memory, [1] * SIZE) == (SIZE if number else 0)
    assert memory.resident_bytes < 200


def text_of(pages, number):
    return [number] * (pages * SIZE)


@pytest.mark.parametrize("short", [1, 3])
def test_nothing_of_worth_goes_while_there_is_room(short):
    cache, memory = manager_of([None], 10_000)
    texts = [text_of(70, 0), *(text_of(2, 1 + n) for n in range(200))]
    for text in texts + [text_of(short, 1000 + n) for n in range(300)]:
        assert run(cache, memory, text) == 0
    assert [run(cache, memory, text) for text in texts] == [len(text) for text in texts]


def test_a_long_text_outlasts_newer_short_ones_but_not_for_ever():
    def known_after(others):
        cache, memory = manager_of([None], 100)
        run(cache, memory, text_of(70, 0))
        for number in range(1, 1 + others):
            run(cache, memory, text_of(2, number))
        assert run(cache, memory, text_of(2, others)) == 2 * SIZE
        return run(cache, memory, text_of(70, 0)) // SIZE

    assert known_after(50) == 70
    assert known_after(500) == 0


def test_a_text_that_was_used_twice_outlasts_newer_ones_used_once():
    cache, memory = manager_of([None], 40)
    for number in 0, 0, *range(1, 16):
        run(cache, memory, text_of(4, number))
    assert [run(cache, memory, text_of(4, number)) for number in (0, 5)] == [4 * SIZE, 0]


def test_chats_in_use_are_not_given_up_for_a_long_text_that_has_gone_stale():
    cache, memory = manager_of([None], 150)
    for _ in range(2):
        run(cache, memory, text_of(130, 0))
    turns = [[run(cache, memory, text_of(5 + n, chat)) for chat in range(1, 7)] for n in range(8)]
    assert all(sum(turns[n]) > 0.9 * 6 * (4 + n) * SIZE for n in range(2, 8))


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_match_is_found_among_many_siblings(seed, monkeypatch):
    monkeypatch.setattr("forerun._cache.prefix_index._MOST_SCRAPS", 10_000)
    rng, (cache, memory), seen = random.Random(seed), manager_of([None], 10_000), {()}
    for _ in range(400):
        text = rng.choices(range(5), k=rng.randint(1, 9))
        starts = [tuple(text[:length]) for length in range(len(text) + 1)]
        assert run(cache, memory, text) == max(len(start) for start in starts if start in seen)
        seen.update(starts)
    assert (cache.pool.held_bytes, cache.pool.lost_pages) == (0, 0)


def test_a_page_is_known_only_after_the_same_text_and_with_the_same_salt():
    cache, memory = manager_of([None], 100)
    assert run(cache, memory, [1] * SIZE + [2] * SIZE) == 0
    assert run(cache, memory, [3] * SIZE) == 0
    assert run(cache, memory, [3] * SIZE + [2] * SIZE) == SIZE
    assert run(cache, memory, [3] * SIZE, salt=b"other") == 0
    cache.forget(b"")
    assert run(cache, memory, [3] * SIZE) == 0
    assert run(cache, memory, [3] * SIZE, salt=b"other") == SIZE


def test_a_window_goes_on_only_from_a_checkpoint_and_remembers_where_texts_parted():
    cache, memory = manager_of([None, 8], 1000)
    text = list(range(100))
    assert run(cache, memory, text, checkpoints=[30]) == 0
    assert run(cache, memory, text[:30] + [0] * 40) == 30
    assert run(cache, memory, text[:61] + [0] * 40) == 32  # the end of the checkpoint's page
    assert run(cache, memory, text[:61] + [1] * 40) == 61
    assert run(cache, memory, [*text, 5]) == 100


def test_a_growing_text_keeps_only_its_latest_windows():
    cache, memory = manager_of([None, 8], 1000)
    for length in range(10, 400, 10):
        assert run(cache, memory, list(range(length))) == length - 10
    full, window = 390 // SIZE + 2, 12  # pages: the last two turns and a window before them
    assert memory.resident_bytes <= full + 3 * window


def test_groups_trade_memory_within_the_budget():
    cache, memory = manager_of([None, 8], 10)
    for number in range(5):  # short texts fill the budget, mostly with the window's large pages
        run(cache, memory, [number] * 8)
    assert memory.resident_bytes == 40
    assert cache.layout.tokens == (40 - 3 * 3) * SIZE
    run(cache, memory, [9] * cache.layout.tokens)
    assert memory.resident_bytes == 40
