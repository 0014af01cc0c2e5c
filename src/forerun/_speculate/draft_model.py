"""Guesses from a smaller model, which samples with the same settings and the same noise."""

import bisect
import dataclasses
import math
import time

from forerun._backends.protocol import Backend, Outcome, Sample, Sampler, Sampling, Span
from forerun._cache.manager import CacheManager, SequenceCache
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.protocol import Budget, Proposal

_LONGEST_DRAFT = 15
# Guesses are classed by the draft model's own probability. The last class is all guesses together.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)
_RATES = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95, 0.65)
_ANY = len(_RATES) - 1


class DraftModel:
    """What all requests share: the small model, its KV cache, and its measured statistics."""

    def __init__(self, backend: Backend, vocab_size: int, context: int, prefill_chunk: int) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.context, self.prefill_chunk = context, prefill_chunk
        self.cache = CacheManager(backend.capabilities.cache, backend)
        self.rates = AcceptanceRates.for_model(_RATES)
        self.step_seconds: float | None = None
        self.reads = 0


class ModelDrafter:
    def __init__(
        self, model: DraftModel, sampling: Sampling, prompt_length: int, salt: bytes
    ) -> None:
        bias = [(token, bias) for token, bias in sampling.logit_bias if token < model.vocab_size]
        self._model = model
        self._sampling = dataclasses.replace(sampling, logit_bias=bias)
        self._prompt_length = prompt_length
        self._rates = model.rates.for_request()
        self._sampler: Sampler | None = None
        self._cache = SequenceCache(salt)
        self._tokens: list[int] = []  # the real text, as far as this drafter has seen it
        self._computed = 0  # positions of the real text that are in the cache
        self._guesses: list[int] = []  # the last draft; all but its last token are in the cache
        self._kinds: list[int] = []

    def forecast(self, budget: Budget) -> float:
        """The rate to expect from a typical draft, before any work is done for it."""
        best, chance, expected, step = 0.0, 1.0, 0.0, self._step_cost(budget)
        for length in range(1, min(budget.depth, 8) + 1):
            chance *= self._rates[_ANY]
            expected += chance
            best = max(best, budget.rate(length, expected, length * step))
        return best

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        model = self._model
        depth = min(budget.depth, _LONGEST_DRAFT, model.context - len(tokens))
        if depth < 1 or not self._catch_up(tokens, len(tokens) + depth):
            return None
        assert self._sampler
        chances: list[float] = []
        chance, step = 1.0, self._step_cost(budget)
        start, feed = self._computed, tokens[self._computed :]
        while len(chances) < depth:
            began = time.perf_counter()
            outcome = self._run(start, feed, Sample(self._sampler, top_logprobs=0))
            if len(feed) == 1:
                seconds = time.perf_counter() - began
                model.step_seconds = 0.9 * (model.step_seconds or seconds) + 0.1 * seconds
            self._computed = len(tokens)
            if outcome.broken or outcome.tokens[0] >= model.vocab_size:
                break
            start, feed = start + len(feed), outcome.tokens
            self._guesses += feed
            self._kinds.append(bisect.bisect(_CONFIDENCES, math.exp(outcome.logprobs[0][0])))
            chance *= self._rates[self._kinds[-1]]
            chances.append(chance)
            count, expected = len(chances), sum(chances)
            further = budget.rate(
                count + 1, expected + chance * self._rates[_ANY], (count + 1) * step
            )
            if further <= budget.rate(count, expected, count * step):
                break
        return Proposal.chain(self._guesses, chances, budget.best_length(chances, least=1))

    def observe(self, outcome: Outcome) -> None:
        for guess, kind, token in zip(self._guesses, self._kinds, outcome.tokens, strict=False):
            self._rates.learn(kind, guess == token)
            self._rates.learn(_ANY, guess == token)
            if guess != token:
                break

    def close(self) -> None:
        if self._cache.tables:
            self._model.cache.keep(self._cache, self._tokens, self._computed)
            self._model.cache.release(self._cache)

    def _step_cost(self, budget: Budget) -> float:
        seconds, unit = self._model.step_seconds, budget.costs.unit_seconds
        return seconds / unit if seconds and unit else 0.1

    def _run(self, start: int, tokens: list[int], want: Sample | None = None) -> Outcome:
        backend, span = self._model.backend, Span(self._cache.tables, start, tokens, want)
        self._model.reads += 1
        return backend.read([backend.submit([span])])[0][0]

    def _catch_up(self, tokens: list[int], length: int) -> bool:
        """Brings the sampler and the cache up to the real text, with pages for `length` tokens.

        The last chunk is left for the pass that makes the first guess. Returns False if the cache
        has no room, or if the text has a token that the draft model lacks.
        """
        model, new = self._model, tokens[len(self._tokens) :]
        if any(token >= model.vocab_size for token in new):
            return False
        if self._sampler is None:
            claimed = model.cache.claim(self._cache, tokens, len(tokens) - 1, length)
            if claimed is None:
                return False
            self._computed = claimed
            self._sampler = model.backend.new_sampler(self._sampling, tokens[: self._prompt_length])

        for guess, token in zip(self._guesses[:-1], new[:-1], strict=False):
            if guess != token:
                break
            self._computed += 1
        counted = max(len(self._tokens), self._prompt_length)
        self._sampler.rewind(counted - self._prompt_length)
        for token in tokens[counted:]:
            self._sampler.push(token)
        self._tokens += new
        self._guesses, self._kinds = [], []

        self._computed = min(self._computed, len(tokens) - 1)
        return self._prefill(length)

    def _prefill(self, length: int) -> bool:
        cache, own, last = self._model.cache, self._cache, len(self._tokens) - 1
        while True:
            start, stop = self._computed, self._computed + self._model.prefill_chunk
            cache.advance(own, start)
            if start == last or (stop > last and cache.reach(own, length) >= length):
                return cache.extend(own, length)
            if not cache.extend(own, start + 1):
                return False
            stop = min(stop, last, cache.reach(own, stop))
            cache.extend(own, stop)
            self._run(start, self._tokens[start:stop])
            self._computed = stop
