"""Fits a head to the model's next distribution and next state, a batch at a time."""

import functools
import timeit
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from forerun._models.model_config import ModelConfig
from forerun._models.network import Network
from forerun._tune.corpus import Floats, Indices, Records, examples, rows_of, token_weights
from forerun._tune.layers import Pass, Shape, Tensors, random_tensors
from forerun._tune.optimizer import MatrixSteps, VectorSteps
from forerun._tune.whitening import Basis, Whitening

_RATE = 0.03  # the spectral norm of a step
_BATCH = 512
_DROPOUT = 0.2
# The weight of the mean squared error, beside the cross-entropy. A state says far more than a
# few likely tokens do, so it leads. It falls with the learning rate.
_STATE_LOSS = 20.0, 100.0
# Beyond this hidden size the weight grows with its square, or the cross-entropy unsettles the fit.
_NARROW = 1024
_TEMPERATURE = 0.8  # of the distribution to learn
_DEEPER = 0.25  # the share of a batch that goes on from the head's own states
_COLUMNS = 768  # of the short list, that a batch scores beside its own likely tokens
_SHORT_LIST_SHARE, _SHORT_LIST_LIMITS = 0.011, (4096, 16384)  # of the model's weights; tokens
_MOST_THREADS = 16
_LAYERS_SHARE = 0.5  # of a step's time. The loss and the optimizer take the rest
_SAMPLE = 8192  # rows from which a whitening is estimated


class _Guessed(NamedTuple):
    """Records, with the head's standardized states in place of the model's."""

    places: Indices
    states: Floats


class Fitter:
    def __init__(
        self,
        network: Network,
        records: Records,
        start: Tensors | None,
        pool: Executor,
        threads: int,
        rng: np.random.Generator,
    ) -> None:
        """`start` is a head to go on from."""
        config, self._records, self._pool, self._rng = network.config, records, pool, rng
        self._examples, self._queue = examples(records, held_out=False), np.empty(0, np.intp)
        weights = token_weights(records, config.vocab_size)
        listed = _SHORT_LIST_SHARE * network.info.parameters // config.hidden_size
        listed = int(np.clip(listed // 64 * 64, *_SHORT_LIST_LIMITS))
        self.short_list = np.sort(np.argsort(-weights, kind="stable")[:listed])
        self._priors = weights[self.short_list] / weights[self.short_list].sum()
        self._columns = np.full(config.vocab_size, len(self.short_list))  # by token
        self._columns[self.short_list] = np.arange(len(self.short_list))

        tokens = np.union1d(records["token"], records["previous"])
        self._rows = np.zeros(config.vocab_size, np.intp)  # by token, in `_embeddings`
        self._rows[tokens] = np.arange(len(tokens))
        embeddings = rows_of(network.embedding, tokens)
        sample = rng.permutation(self._examples)[:_SAMPLE]
        states = Whitening(records["state"][sample].astype(np.float32))
        words = Whitening(embeddings[self._rows[records["token"][sample]]])
        self._basis = Basis(states, words)
        for part in np.array_split(embeddings, len(tokens) // 1024 + 1):
            part[:] = words.whitened(words.standardized(part))
        self._embeddings = embeddings
        # With these, a standardized state gives logits.
        self._outputs = rows_of(network.head.weight, self.short_list)
        self._outputs *= config.logit_scale
        self._offsets = self._outputs @ states.mean
        self._outputs *= states.spread

        self._state_factor = max(1, config.hidden_size / _NARROW) ** 2
        shape = Shape.for_model(config.hidden_size)
        self._tensors = self._basis.unfold(start) if start else random_tensors(shape, rng)
        self._steps = {
            name: (MatrixSteps if tensor.ndim == 2 else VectorSteps)(tensor)
            for name, tensor in self._tensors.items()
        }
        parts = min(threads, _MOST_THREADS)
        self._part = max(256, _BATCH // parts)
        nothing = _Guessed(np.empty(0, np.intp), np.empty((0, shape.hidden), np.float32))
        self._guessed = [nothing] * parts
        # Slices of this are a batch's masks, which is much cheaper than drawing them.
        kept = rng.random(2 * self._part * 3 * shape.hidden, np.float32) >= _DROPOUT
        self._masks = kept / np.float32(1 - _DROPOUT)

    @property
    def tensors(self) -> Tensors:
        """A copy, as a file has them."""
        return self._basis.fold(self._tensors)

    def step(self, pace: float) -> int:
        """`pace` is the share of the full learning rate. Returns the size of the batch."""
        state_loss = float(np.interp(pace, (0, 1), _STATE_LOSS)) * self._state_factor
        learn = functools.partial(self._learn, state_loss)
        fresh = [self._draw(self._part - len(each.places)) for each in self._guessed]
        rngs = self._rng.spawn(len(fresh))
        results = list(self._pool.map(learn, fresh, self._guessed, rngs))
        self._guessed = [guessed for _, guessed in results]

        def update(name: str) -> None:
            total = results[0][0][name]
            for gradients, _ in results[1:]:
                total += gradients[name]
            self._steps[name].take(total, _RATE * pace)

        list(self._pool.map(update, self._steps))
        return self._part * len(fresh)

    def _draw(self, count: int) -> Indices:
        while len(self._queue) < count:
            self._queue = np.concatenate([self._queue, self._rng.permutation(self._examples)])
        drawn, self._queue = self._queue[:count], self._queue[count:]
        return drawn

    def _learn(
        self, state_loss: float, fresh: Indices, guessed: _Guessed, rng: np.random.Generator
    ) -> tuple[Tensors, _Guessed]:
        """The gradients on a part of a batch, and the states from which the next goes deeper."""
        places, whitening = np.concatenate([fresh, guessed.places]), self._basis.states
        given, wanted = self._records[places], self._records[places + 1]
        states = whitening.standardized(given["state"][: len(fresh)].astype(np.float32))
        states = np.concatenate([states, guessed.states])
        tokens = (self._embeddings[self._rows[given[name]]] for name in ("token", "previous"))
        inputs = np.hstack([whitening.whitened(states), *tokens])
        inputs *= self._masks[rng.integers(inputs.size) :][: inputs.size].reshape(inputs.shape)

        run = Pass(self._tensors, inputs, states)
        slope = run.result - whitening.standardized(wanted["state"].astype(np.float32))
        slope *= 2 * state_loss / slope.shape[1]
        slope += self._distillation_slope(run.result, wanted, rng)
        deeper = rng.permutation(np.flatnonzero(wanted["continued"]))[: int(_DEEPER * len(places))]
        own = run.result[deeper]
        # No larger than a typical state, or one that feeds on itself could grow without bound.
        own /= np.maximum(1, np.sqrt(np.mean(own**2, 1, keepdims=True)))
        return run.gradients(slope), _Guessed(places[deeper] + 1, own)

    def _distillation_slope(
        self, states: Floats, wanted: Records, rng: np.random.Generator
    ) -> Floats:
        """Of the cross-entropy, estimated on a sample of the short list.

        A token is in the sample with a chance that grows with its weight in this batch and in the
        text, and counts by the inverse of that chance.
        """
        logits = wanted["logprobs"].astype(np.float32) / _TEMPERATURE
        targets = np.exp(logits - logits[:, :1])
        targets /= targets.sum(1, keepdims=True)
        listed, columns = len(self.short_list), self._columns[wanted["top"]]
        masses = np.bincount(columns.ravel(), targets.ravel(), listed + 1)[:listed]
        chances = np.minimum(1, 5 * masses + _COLUMNS * self._priors).astype(np.float32)
        chosen = np.flatnonzero(rng.random(listed) < chances)
        spots = np.full(listed + 1, len(chosen))  # the last is for all that was not chosen
        spots[chosen] = np.arange(len(chosen))
        dense = np.zeros((len(states), len(chosen) + 1), np.float32)
        np.put_along_axis(dense, spots[columns], targets, 1)
        dense = dense[:, :-1] / chances[chosen]

        outputs = self._outputs[chosen]
        scores = states @ outputs.T
        scores += self._offsets[chosen] - np.log(chances[chosen])
        scores -= scores.max(1, keepdims=True)
        np.exp(np.maximum(scores, -30, out=scores), out=scores)  # subnormal numbers are slow
        scores *= (dense.sum(1) / scores.sum(1))[:, None]
        scores -= dense
        return np.asarray(scores @ outputs)


def examples_a_second(config: ModelConfig, pool: Executor, threads: int) -> float:
    """What a `Fitter` will reach, judged by the layers' speed on random inputs."""
    rng, hidden = np.random.default_rng(0), config.hidden_size
    tensors = random_tensors(Shape.for_model(hidden), rng)
    inputs, parts = rng.standard_normal((128, 3 * hidden), np.float32), min(threads, _MOST_THREADS)

    def work(_: int) -> None:
        run = Pass(tensors, inputs, inputs[:, :hidden])
        run.gradients(run.result)

    seconds = min(timeit.repeat(lambda: list(pool.map(work, range(parts))), repeat=3, number=1))
    return _LAYERS_SHARE * parts * len(inputs) / seconds
