"""Who waits for whom. There is no model, and time is the number of rows run."""

import random

import pytest

from forerun._cache.layout import CacheLayout, GroupLayout
from forerun._cache.manager import CacheManager
from forerun._scheduler import Scheduler, Sequence


class NoMemory:
    def copy_page(self, group, source, target):
        pass


class Run:
    def __init__(self, chunk=256, pages=10_000, most_running=32):
        layout = CacheLayout(32, (GroupLayout(None, 1, pages),), pages)
        self.scheduler = Scheduler(CacheManager(layout, NoMemory()), chunk, most_running)
        self.now, self._arrived, self.waited = 0, {}, {}
        self._random = random.Random(0)

    def add(self, length, start=(), answer=1):
        tokens = [*start, *self._random.choices(range(50_000), k=length - len(start))]
        sequence = Sequence(tokens, length + answer)
        self.scheduler.add(sequence)
        self._arrived[sequence] = self.now
        return sequence

    def step(self):
        works = self.scheduler.schedule(settled=True)
        assert works
        self.now += sum(work.stop - work.start for work in works)
        for sequence in (work.sequence for work in works if work.samples):
            self.waited.setdefault(sequence, self.now - self._arrived[sequence])
            sequence.pending -= 1
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.limit:
                self.scheduler.remove(sequence)

    def first_token(self, sequence):
        """How long it waited for that."""
        while sequence not in self.waited:
            self.step()
        return self.waited[sequence]


@pytest.mark.parametrize("chunk", [1, 64, 256])
@pytest.mark.parametrize("shared", [0, 20, 200, 300])
@pytest.mark.parametrize("between", [[], [4000], [3500, 6000, 2100]])
@pytest.mark.parametrize("head_start", [0, 3])
def test_a_short_prompt_beside_long_ones(chunk, shared, between, head_start):
    run = Run(chunk)
    long = run.add(4000)
    for _ in range(head_start):
        run.step()
    for length in between:
        run.add(length)
    short = run.add(300, long.tokens[:shared])
    assert run.first_token(short) <= 2 * 300 + 256
    assert run.first_token(long) <= 4000 + 300 + 256
    assert short.reused >= shared - 32


def test_prompts_of_every_size_each_take_time_in_proportion():
    run, lengths = Run(), [16_000, 4030, 1000, 180, 30]
    for sequence, length in [(run.add(length), length) for length in lengths]:
        assert run.first_token(sequence) <= len(lengths) * length + 64


@pytest.mark.parametrize("chunk", [1, 256])
@pytest.mark.parametrize("most_running", [2, 32])
def test_no_prompt_starves_in_a_flood_of_shorter_ones(chunk, most_running):
    run = Run(chunk, most_running=most_running)
    first, second, medium = run.add(2000), run.add(2000), run.add(300)
    flood = []
    while second not in run.waited:
        flood = [sequence for sequence in flood if sequence not in run.waited]
        flood += [run.add(40) for _ in range(8 - len(flood))]
        run.step()
        assert run.now < 12_000
    assert run.waited[medium] <= 3 * 300 + 256
    assert run.waited[first] <= 2 * 2000 + 300 + 256


def test_equal_prompts_are_read_in_turn_and_many_short_ones_fill_their_half():
    run = Run()
    prompts = [run.add(1024) for _ in range(3)]
    assert [run.first_token(sequence) for sequence in prompts] == [1024, 2048, 3072]
    run.add(4000)
    short = [run.add(8) for _ in range(32)]
    assert run.first_token(short[-1]) <= 2 * 32 * 8


def test_a_short_prompt_behind_a_large_batch():
    run = Run()
    for _ in range(400):
        run.add(200)
    assert run.first_token(run.add(30)) <= 64


def test_short_prompts_pass_one_that_waits_for_pages_but_cannot_keep_it_out():
    run = Run(pages=150)
    answering = run.add(3000, answer=100)
    run.first_token(answering)
    blocked, short = run.add(4600), run.add(100, answer=40)
    assert run.first_token(short) < 200
    while blocked not in run.waited:
        if len(run.scheduler.running) + len(run.scheduler.waiting) < 6:
            run.add(100, answer=40)
        run.step()
        assert run.now < 12_000
