"""A prompt's n-gram index is built in chunks, shared by its samples, and kept between turns."""

import random

import pytest
from support.engine import watch_steps

import forerun
from forerun._cache.prompt import SharedPrompt, Sharing
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.costs import PassCosts
from forerun._speculate.lookahead import NgramPool
from forerun._speculate.ngram import NGRAM_RATES, NgramDrafter
from forerun._speculate.prompt_index import OVERLAP, PromptIndex
from forerun._speculate.protocol import Budget
from forerun._speculate.suffixes import SuffixIndex

FIXED = {"seed": 1, "ignore_eos": True, "max_tokens": 4}


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or method(*args))
    return calls


def best_guesses(text):
    """The tokens that followed the longest earlier match of the text's ending, up to OVERLAP."""
    digits = "".join(map(str, text))
    longest = max(n for n in range(OVERLAP) if digits[len(text) - n :] in digits[:-1])
    ending = digits[len(text) - longest :]
    return longest and {t for i, t in enumerate(text) if digits.endswith(ending, 0, i)}


@pytest.mark.parametrize("seed", range(30))
def test_a_guess_follows_the_longest_match_in_any_block(seed, monkeypatch):
    monkeypatch.setattr("forerun._speculate.prompt_index.BLOCK_TOKENS", 100)
    monkeypatch.setattr("forerun._speculate.prompt_index._SMALL_BLOCK_TOKENS", 40)
    rng, index = random.Random(seed), PromptIndex(0)
    text = rng.choices(range(2 + seed % 4), k=rng.randint(65, 400))
    blocks = index.blocks(SharedPrompt(text[:], Sharing(), 32))
    rates = AcceptanceRates.for_model(NGRAM_RATES)
    drafter = NgramDrafter(rates, blocks, len(text) - OVERLAP, always=True)
    for _ in range(60):
        at = rng.randrange(len(text))
        text += text[at : at + rng.choice([1, 1, 3, 20])]
        proposal = drafter.propose(text, Budget(30, 1000, PassCosts(), 1, 1))
        if all(block.ready for _, block in blocks):
            assert proposal.draft.tokens[0] in best_guesses(text)
        index.build(70)
    assert all(block.ready for _, block in blocks)


def test_in_a_large_batch_it_looks_seldom_and_still_finds_a_long_match(monkeypatch):
    text, index = random.Random(0).choices(range(1000), k=3000), PromptIndex(0)
    blocks = index.blocks(SharedPrompt(text[:], Sharing(), 32))
    index.build(10_000)
    rates = AcceptanceRates.for_model(NGRAM_RATES)
    drafter = NgramDrafter(rates, blocks, len(text) - OVERLAP, always=False)
    walks, guesses = calls_of(monkeypatch, SuffixIndex, "walk"), []
    for token in [*range(1000, 1100), *text[500:540]]:
        text.append(token)
        proposal = drafter.propose(text, Budget(30, 1000, PassCosts(), 32, 32))
        guesses.append(proposal and proposal.draft.tokens[0])
    assert guesses[:100] == [None] * 100 and guesses[-20:] == text[521:541]
    assert len(walks) < 50 * len(blocks)


def test_samples_and_turns_share_one_index(long_folder, monkeypatch):
    indexed = calls_of(monkeypatch, SuffixIndex, "append")
    prompt = random.Random(0).choices(range(3, 259), k=6500)
    with forerun.load(long_folder) as model:
        model.generate_batch([prompt], n=8, **FIXED)
        assert 6500 < len(indexed) < 7100
        indexed.clear()
        model.generate_batch([[*prompt, *prompt[:100]]], n=8, **FIXED)
        assert len(indexed) < 1000


def test_no_step_waits_for_a_whole_prompt_to_be_indexed(long_folder, monkeypatch):
    prompt = random.Random(0).choices(range(3, 259), k=6500)
    indexed = calls_of(monkeypatch, SuffixIndex, "append")
    pooled = calls_of(monkeypatch, NgramPool, "add")
    with forerun.load(long_folder) as model:
        plain = model.generate(prompt, speculate="off", **FIXED | {"max_tokens": 60})
        totals = []
        watch_steps(model, lambda spans: totals.append(len(indexed) + len(pooled)))
        for mode in "ngram", "lookahead":
            result = model.generate(prompt, speculate=mode, **FIXED | {"max_tokens": 60})
            assert result.tokens == plain.tokens
    assert len(indexed) > 6500 < len(pooled)
    assert max(b - a for a, b in zip([0, *totals], totals, strict=False)) < 2400


def test_kept_blocks_are_bounded_and_a_private_prompt_leaves_none():
    index = PromptIndex(kept_tokens=3 * 2048)
    index.blocks(SharedPrompt([0] * 5000, Sharing(b"private", True), 32))
    assert not index._blocks
    for number in range(10):
        index.blocks(SharedPrompt([number] * 5000, Sharing(), 32))
    assert 2 * 2048 < sum(block.size for block in index._blocks.values()) <= 4 * 2048


def test_questions_about_one_text_are_all_soon_indexed():
    index, text = PromptIndex(10_000), random.Random(0).choices(range(1000), k=1900)
    held = [index.blocks(SharedPrompt([*text, *[n] * 20], Sharing(), 32)) for n in range(16)]
    for _ in range(8):
        index.build(256)
    blocks = {block for blocks in held for _, block in blocks}
    assert all(block.ready for block in blocks)
    assert sum(block.size for block in blocks) < 1900 + 16 * 512


def test_a_failure_while_indexing_ends_only_that_prompt_s_requests(tiny, monkeypatch):
    append = SuffixIndex.append
    with monkeypatch.context() as patch:
        patch.setattr(
            SuffixIndex, "append", lambda self, token: append(self, token + 1 // (token - 9))
        )
        failed, other = tiny.generate_batch(
            [[9] + [20] * 200, [20] * 200], return_errors=True, **FIXED
        )
    assert "ZeroDivisionError" in str(failed)
    assert len(other.tokens) == len(tiny.generate([9] + [20] * 200, **FIXED).tokens) == 4
