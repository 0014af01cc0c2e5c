"""Guesses from a smaller model, which samples with the same settings and the same noise."""

import bisect
import dataclasses
import math
import time
from collections.abc import Hashable

from forerun._backends.protocol import Backend, Outcome, Sampler, Sampling, Span
from forerun._paging import Pages
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.protocol import Budget, Proposal

_LONGEST_DRAFT = 15
# Guesses are classed by the draft model's own probability. The last class is all guesses together.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)
_RATES = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95, 0.65)
_ANY = len(_RATES) - 1


class DraftModel:
    """What all requests share: the small model, its own cache, and what is known of it."""

    def __init__(self, backend: Backend, vocab_size: int, context: int, prefill_chunk: int) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.context, self.prefill_chunk = context, prefill_chunk
        self.pages = Pages(
            backend.capabilities.pages, backend.capabilities.page_tokens, backend.copy_page
        )
        self.rates = AcceptanceRates.for_model(_RATES)
        self.step_seconds: float | None = None
        self.reads = 0


class ModelDrafter:
    def __init__(
        self, model: DraftModel, sampling: Sampling, prompt_length: int, salt: Hashable
    ) -> None:
        bias = [(token, bias) for token, bias in sampling.logit_bias if token < model.vocab_size]
        self._model, self._salt = model, salt
        self._sampling = dataclasses.replace(sampling, logit_bias=bias)
        self._prompt_length = prompt_length
        self._rates = model.rates.for_request()
        self._sampler: Sampler | None = None
        self._pages: list[int] = []
        self._tokens: list[int] = []  # the real text, as far as this drafter has seen it
        self._computed = 0  # positions of the real text that are in the pages
        self._guesses: list[int] = []  # the last proposal, whole: all but its last are in the pages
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
        chances: list[float] = []
        chance, step = 1.0, self._step_cost(budget)
        start, feed = self._computed, tokens[self._computed :]
        while len(chances) < depth:
            began = time.perf_counter()
            outcome = self._run(Span(self._pages, start, feed, self._sampler, top_logprobs=0))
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
        self._model.pages.keep(self._salt, self._pages, self._tokens[: self._computed])
        self._model.pages.release(self._pages)

    def _step_cost(self, budget: Budget) -> float:
        seconds, unit = self._model.step_seconds, budget.costs.unit_seconds
        return seconds / unit if seconds and unit else 0.1

    def _run(self, span: Span) -> Outcome:
        backend = self._model.backend
        self._model.reads += 1
        return backend.read([backend.submit([span])])[0][0]

    def _catch_up(self, tokens: list[int], length: int) -> bool:
        """Brings the cache and the counts to the real text, all but a last chunk to sample from."""
        model, new = self._model, tokens[len(self._tokens) :]
        if any(token >= model.vocab_size for token in new):
            return False
        if self._sampler is None:
            claimed = model.pages.claim(self._salt, tokens[:-1], length)
            if claimed is None:
                return False
            self._pages, self._computed = claimed
            self._sampler = model.backend.new_sampler(self._sampling, tokens[: self._prompt_length])
        elif not model.pages.extend(self._pages, length):
            return False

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
        while len(tokens) - self._computed > model.prefill_chunk:
            stop = self._computed + model.prefill_chunk
            self._run(Span(self._pages, self._computed, tokens[self._computed : stop]))
            self._computed = stop
        return True
