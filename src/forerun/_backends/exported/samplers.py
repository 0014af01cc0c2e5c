"""A sequence's sampling state, whether the host or the exported program does the sampling."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._backends.exported.program import NO_TOKEN, SamplerInputs
from forerun._backends.protocol import Sampling
from forerun._backends.sampling import SETTINGS, noise_key


class SequenceSampler:
    """The host's record of a sequence, from which a program's penalty counts can be rebuilt."""

    def __init__(self, vocab_size: int, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.native = _native.Sampler(vocab_size, sampling, prompt)
        self.noise_seed, self.prompt = sampling.noise_seed, list(prompt)
        self.settings = np.array([getattr(sampling, name) for name in SETTINGS], np.float32)
        self.bias = np.zeros(vocab_size, np.float32)
        for token, bias in sampling.logit_bias:
            self.bias[token] += bias
        self.output: list[int] = []

    def push(self, token: int, /) -> None:
        self.native.push(token)
        self.output.append(token)

    def rewind(self, length: int, /) -> None:
        self.native.rewind(length)
        del self.output[length:]


class Counts:
    """Tracks which tokens are in a program's penalty counts, and sends it the missing ones."""

    def __init__(self, vocab_size: int) -> None:
        self._words = -(-vocab_size // 32)
        self._idle = SequenceSampler(vocab_size, Sampling(0, 0, 1, 0, 1, 0, 0, [], 0), [])
        self._owner: SequenceSampler | None = None
        self._counted: list[int] = []  # the owner's output tokens that have been counted

    def inputs(
        self,
        sampler: SequenceSampler | None,
        depths: Sequence[int],
        masks: NDArray[np.int32] | None,
    ) -> SamplerInputs:
        """The sampler's inputs for rows at these draft depths, where 0 samples the next token.

        Call `forget` if the program then fails.
        """
        sampler = sampler or self._idle
        counted = len(self._counted)
        reset = sampler is not self._owner or sampler.output[:counted] != self._counted
        prompt, output = (
            (sampler.prompt, sampler.output) if reset else ([], sampler.output[counted:])
        )
        self._owner, self._counted = sampler, sampler.output[:]

        history = np.array(prompt + output or [NO_TOKEN], np.int64)
        keys = [noise_key(sampler.noise_seed, len(sampler.output) + depth) for depth in depths]
        allowed = np.full((len(depths), self._words), -1, np.int32)
        if masks is not None:
            allowed[: len(masks)] = masks
        return SamplerInputs(
            settings=sampler.settings,
            logit_bias=sampler.bias,
            noise_keys=np.array(keys, np.int64),
            token_mask=allowed,
            reset=np.array([reset]),
            history=history,
            is_prompt=np.arange(len(history)) < len(prompt),
        )

    def forget(self) -> None:
        self._owner = None
