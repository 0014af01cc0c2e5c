"""Guesses from a smaller model, which samples with the same settings and the same noise."""

import bisect
import dataclasses
import math
import sys

from forerun._backends.protocol import Outcome, Sample, Sampler, Sampling, Span
from forerun._cache.prefix_index import common_length
from forerun._cache.prompt import SharedPrompt
from forerun._scheduler import SHORT_PREFILL, Sequence
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.draft_model import DraftModel
from forerun._speculate.protocol import ASK_AGAIN, Budget, Proposal

_LONGEST_DRAFT = 15
_LONGEST_FEED = 32  # tokens that a first guess's pass reads; more are left to the prefill
_USUAL_ANSWER = 512  # tokens over which reading a prompt has to pay; later turns count too
# Guesses are classed by the draft model's own probability. The last class is all guesses together.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)
MODEL_RATES = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95, 0.65)
_ANY = len(MODEL_RATES) - 1


@dataclasses.dataclass(slots=True)
class _Attempt:
    """One draft. All but its last guess are in the cache, after the real text.

    A recurrent state stays at the real text's end, and the guesses run on a copy of it.
    """

    budget: Budget
    length: int  # of the real text
    tables: list[list[int]]  # a sequence that is preempted gets others
    guesses: list[int] = dataclasses.field(default_factory=list)
    kinds: list[int] = dataclasses.field(default_factory=list)
    chances: list[float] = dataclasses.field(default_factory=list)


class ModelDrafter:
    """Makes no guess until the draft model has read the text, which takes steps of its own."""

    def __init__(
        self, model: DraftModel, rates: AcceptanceRates, sampling: Sampling, prompt: SharedPrompt
    ) -> None:
        bias = [(token, bias) for token, bias in sampling.logit_bias if token < model.vocab_size]
        self._model, self._rates, self._prompt = model, rates, prompt
        self._sampling = dataclasses.replace(sampling, logit_bias=bias)
        self._sampler: Sampler | None = None
        self._counted = 0  # output tokens of the real text that the sampler has
        self._attempt: _Attempt | None = None
        self._answered = True  # false between ASK_AGAIN and the proposal
        self._unreadable = False  # the text has a token that the draft model lacks
        # The real text, as far as this drafter has seen it. The scheduler samples nothing for it.
        self.sequence = Sequence([], model.context, prompt.salt, read_from=sys.maxsize)
        self.sequence.cache.hashes = prompt.draft_hashes(model.cache.layout.page_tokens)

    def forecast(self, budget: Budget) -> float:
        """The rate to expect from a typical draft, before any work is done for it."""
        best, chance, expected = 0.0, 1.0, 0.0
        step = self._step_cost(budget, max(1, len(self._model.scheduler.running)))
        reading = self._reading_cost(budget) / min(budget.left, _USUAL_ANSWER)  # for each token
        for length in range(1, min(budget.depth, 8) + 1):
            chance *= self._rates[_ANY]
            expected += chance
            overhead = length * step + (1 + expected) * reading
            best = max(best, budget.rate(length, expected, overhead))
        return best

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        model, sequence, attempt = self._model, self.sequence, self._attempt
        if error := model.failures.get(sequence):
            raise error
        answers, self._answered = not self._answered, True
        if answers and attempt and attempt.length == len(tokens):
            chances = attempt.chances[: budget.depth]
            return Proposal.chain(attempt.guesses, chances, budget.best_length(chances, least=1))

        depth = min(budget.depth, _LONGEST_DRAFT, model.context - len(tokens))
        if depth < 1 or not self._follow(tokens):
            return None
        own = sequence.cache
        if not own.tables or own.state.lost or not 0 < sequence.todo <= _LONGEST_FEED:
            return None
        model.cache.arrive(own, sequence.tokens, sequence.computed)
        model.cache.advance(own, sequence.computed)
        if not model.cache.extend(own, len(tokens) + depth):
            return None
        self._attempt = _Attempt(dataclasses.replace(budget, depth=depth), len(tokens), own.tables)
        model.guessers[sequence], self._answered = self, False
        return ASK_AGAIN

    def span(self) -> Span:
        sequence, attempt = self.sequence, self._attempt
        assert attempt
        state = sequence.cache.state
        slot = state.spare if attempt.guesses and state.spare is not None else state.slot
        if attempt.guesses:
            start, feed = attempt.length + len(attempt.guesses) - 1, attempt.guesses[-1:]
        else:
            start, feed = sequence.computed, sequence.tokens[sequence.computed :]
        sampler = self._sampler if attempt.guesses else self._rewound_sampler()
        assert sampler
        return Span(attempt.tables, start, feed, Sample(sampler, top_logprobs=0), state=slot)

    def take(self, outcome: Outcome, together: int) -> bool:
        attempt = self._attempt
        assert attempt
        self.sequence.computed = attempt.length
        if outcome.broken or outcome.tokens[0] >= self._model.vocab_size:
            return False
        budget, chances = attempt.budget, attempt.chances
        attempt.guesses += outcome.tokens
        attempt.kinds.append(bisect.bisect(_CONFIDENCES, math.exp(outcome.logprobs[0][0])))
        chances.append(self._rates[attempt.kinds[-1]] * (chances[-1] if chances else 1.0))
        count, expected, step = len(chances), sum(chances), self._step_cost(budget, together)
        further = expected + chances[-1] * self._rates[_ANY]
        now = budget.rate(count, expected, count * step)
        pays = count < budget.depth and budget.rate(count + 1, further, (count + 1) * step) > now
        return pays and (count > 1 or self._model.cache.fork_state(self.sequence.cache))

    def observe(self, outcome: Outcome) -> None:
        assert self._attempt
        guesses, kinds = self._attempt.guesses, self._attempt.kinds
        for guess, kind, token in zip(guesses, kinds, outcome.tokens, strict=False):
            self._rates.learn(kind, guess == token)
            self._rates.learn(_ANY, guess == token)
            if guess != token:
                break

    def close(self) -> None:
        if self.sequence.tokens:
            self._model.remove(self.sequence)

    def _step_cost(self, budget: Budget, together: int) -> float:
        """One sequence's part of a pass of the draft model, in passes of the large one."""
        costs, unit = self._model.costs, budget.costs.unit_seconds
        alone = costs.unit_seconds / unit if costs.unit_seconds and unit else 0.1
        return alone * costs.relative(together) / together

    def _reading_cost(self, budget: Budget) -> float:
        """That of the prompt's unread rows, until the reading has been decided on."""
        if self.sequence.tokens:
            return 0.0
        tokens, own = self._prompt.tokens, self.sequence.cache
        unread = len(tokens) - self._model.cache.roughly_known(own, tokens, len(tokens))
        row = budget.costs.relative(SHORT_PREFILL) / SHORT_PREFILL
        return unread * row * self._step_cost(budget, 1)

    def _follow(self, tokens: list[int]) -> bool:
        """Gives the scheduler the real text. Returns False if the draft model cannot read it."""
        sequence = self.sequence
        if self._unreadable:
            return False
        new = tokens[len(sequence.tokens) :]
        if max(new, default=0) >= self._model.vocab_size:
            self._unreadable = True
            return False
        attempt, self._attempt = self._attempt, None
        if (
            attempt
            and attempt.tables is sequence.cache.tables
            and not self._model.cache.layout.states
        ):
            sequence.computed += common_length(attempt.guesses[:-1], new[:-1])
        is_first = not sequence.tokens
        sequence.tokens += new
        if is_first:
            self._model.scheduler.add(sequence)
        return True

    def _rewound_sampler(self) -> Sampler:
        """With the counts of the real text, and of no guess."""
        if self._sampler is None:
            self._sampler = self._model.backend.new_sampler(self._sampling, self._prompt.tokens)
        self._sampler.rewind(self._counted)
        for token in self.sequence.tokens[len(self._prompt.tokens) + self._counted :]:
            self._sampler.push(token)
            self._counted += 1
        return self._sampler
