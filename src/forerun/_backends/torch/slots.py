"""Which sequence has which slot of the device's sampler."""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._backends.protocol import LAST_SAMPLE, Sampling, Span
from forerun._backends.sampling import SETTINGS
from forerun._backends.torch.device import Device
from forerun._backends.torch.sampler import TensorSampler

IDLE_SLOT = 0  # for lines that sample nothing


class SlotSampler:
    """The host's record of a sequence, from which its slot can be filled at any time."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        s = self.sampling = sampling
        self.settings = [float(getattr(sampling, name)) for name in SETTINGS]
        self.draws = s.temperature > 0
        self.filters = self.draws and (s.top_k > 0 or s.top_p < 1 or s.min_p > 0)
        self.counts = (s.repetition_penalty, s.frequency_penalty, s.presence_penalty) != (1, 0, 0)
        self.prompt = np.array(prompt if s.repetition_penalty != 1 else [], np.int64)
        self.output: list[int] = []
        self.unread = 0  # steps that have sampled for it, but have not been read back
        self.slot = IDLE_SLOT
        self.stale = True  # its slot has to be filled before it samples

    @property
    def position(self) -> int:
        return len(self.output) + self.unread

    def last_token(self) -> int:
        return LAST_SAMPLE if self.unread else self.output[-1]

    def push(self, token: int, /) -> None:
        self.output.append(token)
        self.stale |= self.counts

    def rewind(self, length: int, /) -> None:
        self.stale |= self.counts and length < len(self.output)
        del self.output[length:]


def sampler_of(span: Span) -> SlotSampler | None:
    sampler = span.sample and span.sample.sampler
    return sampler if isinstance(sampler, SlotSampler) else None


class Slots:
    """The buffers have a fixed size, but any number of paused sequences may keep their samplers.

    So when no slot is free, the sequence that has gone longest without sampling gives up its own.
    """

    def __init__(self, device: Device, module: TensorSampler) -> None:
        self._device, self._module = device, module
        # By slot, least recently used first.
        self._owners: OrderedDict[int, weakref.ref[SlotSampler] | None] = OrderedDict.fromkeys(
            range(IDLE_SLOT + 1, module.counts.shape[0])
        )

    def seat(self, samplers: Sequence[SlotSampler]) -> None:
        """Readies the slots for one step."""
        for sampler in sorted(samplers, key=lambda sampler: sampler.slot == IDLE_SLOT):
            if sampler.slot == IDLE_SLOT:
                sampler.slot = self._vacate()
                self._owners[sampler.slot] = weakref.ref(sampler)
            self._owners.move_to_end(sampler.slot)
            if sampler.stale:
                self._fill(sampler)

    def _vacate(self) -> int:
        owners = {slot: owner and owner() for slot, owner in self._owners.items()}
        slot = min(owners, key=lambda slot: owners[slot] is not None)
        if evicted := owners[slot]:
            evicted.slot, evicted.stale = IDLE_SLOT, True
        return slot

    def _fill(self, sampler: SlotSampler) -> None:
        if sampler.unread:
            raise RuntimeError("a sampler's slot cannot be filled while it has unread samples")
        bias = sampler.sampling.logit_bias
        lists: tuple[NDArray[Any], ...] = (
            sampler.prompt,
            np.array(sampler.output, np.int64),
            np.array([token for token, _ in bias], np.int64),
            np.array([value for _, value in bias], np.float32),
        )
        self._module.reset(sampler.slot, *map(self._device.upload, lists))
        sampler.stale = False
