"""The sampler as tensor operations, for the torch backend and for exported programs.

It follows native/sampler.cpp and native/noise.h. No Python branch depends on a tensor's values. An
argument that is None, or a switch that is off, only skips work that would have changed nothing.
"""

import torch
from torch import Tensor, nn

from forerun._backends.sampling import BROKEN, SETTINGS

_LOW_32 = 0xFFFFFFFF
_COLDEST = 2.0**-126  # a temperature too small to divide by is greedy


class TensorChooser(nn.Module):
    """From logits to tokens. The caller keeps the penalty counts."""

    ids: Tensor
    bits: Tensor

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.arange(vocab_size))
        bits = [1 << bit for bit in range(31)] + [-(1 << 31)]
        self.register_buffer("bits", torch.tensor(bits, dtype=torch.int32))

    def choose(
        self,
        logits: Tensor,
        counts: Tensor,
        prompted: Tensor,
        bias: Tensor,
        settings: Tensor,
        keys: Tensor | None,
        masks: Tensor | None,
        draft: tuple[Tensor, Tensor] | None = None,
        filtered: bool = True,
    ) -> Tensor:
        """A token for each row, or BROKEN.

        logits    float32 (sequences, rows, vocab_size)
        counts    float32 (sequences, vocab_size): times generated
        prompted  bool (sequences, vocab_size): whether in the prompt
        bias      float32 (sequences, vocab_size)
        settings  float32 (sequences, len(SETTINGS))
        keys      int64 (sequences, rows, 2), from noise_key; None if every row is greedy
        masks     int32 (sequences, rows, words): a bit for each allowed token
        draft     the rows' guesses, int64 (sequences, rows), and bool (sequences, rows, rows) that
                  says at [s, i, j] whether guess j is on the path to row i
        filtered  whether any row has top-k, top-p or min-p
        """
        temperature, top_k, top_p, min_p, repetition, frequency, presence = (
            settings[:, i, None, None] for i in range(len(SETTINGS))
        )
        if masks is not None:
            allowed = (masks[..., None] & self.bits).flatten(2)[..., : self.ids.shape[0]] != 0
            logits = torch.where(allowed, logits, -torch.inf)
        logits = logits + bias[:, None]

        counts = counts[:, None]
        if draft is not None:
            guesses, paths = draft
            places = guesses[:, None].expand_as(paths)
            counts = counts + torch.zeros_like(logits).scatter_add(2, places, paths.float())
        generated = counts > 0
        seen = generated | prompted[:, None]
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, scaled, logits) - frequency * counts - presence * generated

        largest = logits.amax(-1, keepdim=True)
        tokens = logits.argmax(-1, keepdim=True)
        if keys is not None:
            cooled = (logits - largest) / temperature.clamp(min=_COLDEST)
            scores = cooled + gumbel_noise(self.ids, keys)
            if filtered:
                floor = torch.maximum(self._floor(cooled, top_k, top_p), min_p.log())
                scores = torch.where(cooled >= floor, scores, -torch.inf)
            tokens = torch.where(temperature < _COLDEST, tokens, scores.argmax(-1, keepdim=True))
        return torch.where(largest.abs() < torch.inf, tokens, BROKEN)[..., 0]

    def _floor(self, cooled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """The lowest value that top-k and then top-p keep. Tokens that tie with it are kept too."""
        vocab_size = self.ids.shape[0]
        ranked = cooled.topk(vocab_size, -1).values
        within_k = (self.ids < top_k.long()) | (top_k == 0)
        k_floor = torch.where(within_k, ranked, 0.0).amin(-1, keepdim=True)
        mass = torch.where(ranked >= k_floor, ranked.exp(), 0.0)
        within_p = (mass.cumsum(-1) - mass < top_p * mass.sum(-1, keepdim=True)) | (top_p >= 1)
        return torch.where(within_k & within_p, ranked, 0.0).amin(-1, keepdim=True)


class TensorSampler(TensorChooser):
    """Each sequence has a slot in the buffers. A call samples some rows of some sequences."""

    counts: Tensor
    prompted: Tensor
    bias: Tensor

    def __init__(self, vocab_size: int, slots: int) -> None:
        super().__init__(vocab_size)
        self.register_buffer("counts", torch.zeros(slots, vocab_size, dtype=torch.float32))
        self.register_buffer("prompted", torch.zeros(slots, vocab_size, dtype=torch.bool))
        self.register_buffer("bias", torch.zeros(slots, vocab_size, dtype=torch.float32))

    def reset(
        self, slot: int, prompt: Tensor, output: Tensor, biased: Tensor, biases: Tensor
    ) -> None:
        """Fills a slot from a sequence's prompt, output and logit bias. Each may be empty."""
        for buffer in self.counts, self.prompted, self.bias:
            buffer[slot].zero_()
        if len(output):
            self.counts[slot].index_add_(0, output, torch.ones_like(output, dtype=torch.float32))
        if len(prompt):
            self.prompted[slot].index_fill_(0, prompt, True)
        if len(biased):
            self.bias[slot].index_add_(0, biased, biases)

    def count(self, slots: Tensor, tokens: Tensor, kept: Tensor) -> None:
        """Counts each of `tokens` (sequences, rows) that is `kept`, as often as it occurs."""
        places = slots[:, None] * self.ids.shape[0] + tokens.clamp(min=0)
        self.counts.view(-1).index_add_(0, places.flatten(), kept.flatten().float())

    def forward(
        self,
        logits: Tensor,
        slots: Tensor,
        settings: Tensor,
        keys: Tensor | None,
        masks: Tensor | None = None,
        draft: tuple[Tensor, Tensor] | None = None,
        filtered: bool = True,
    ) -> Tensor:
        """As `choose`, for the sequences in these slots. It counts nothing."""
        counts, prompted, bias = (
            buffer.index_select(0, slots) for buffer in (self.counts, self.prompted, self.bias)
        )
        return self.choose(logits, counts, prompted, bias, settings, keys, masks, draft, filtered)


def gumbel_noise(ids: Tensor, keys: Tensor) -> Tensor:
    hashes = _scramble(_scramble(ids ^ keys[..., :1]) ^ keys[..., 1:])
    uniform = (_shifted(hashes, 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)) * 0x21F0AAAD & _LOW_32
    x = (x ^ _shifted(x, 15)) * 0x735A2D97 & _LOW_32
    return x ^ _shifted(x, 15)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """`>>` traces as an operation that ExecuTorch does not have."""
    return x.bitwise_right_shift(bits)
