"""How well a head guesses on held-out text."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._models.network import Network
from forerun._tune.corpus import Floats, Indices, Records, examples, rows_of
from forerun._tune.head_file import Head
from forerun._tune.layers import Pass

_MOST_JUDGED = 8192  # enough to know a rate within about one point
_CLEAR_LEAD = 1.645  # standard errors, which luck gives one time in twenty
_RIVALS = 64  # the native backend shares a chance among so many guesses
_SHARPNESSES = np.geomspace(0.5, 2.5, 33, dtype=np.float32)


class Verdict(NamedTuple):
    right: NDArray[np.bool_]  # where the first guess is the model's likeliest token
    sharpness: float  # with which the chance of that guess is truest

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())

    def beats(self, other: "Verdict") -> bool:
        """McNemar's test. On a short text, a worse head often has a few more right guesses."""
        lead = self.right.sum() - other.right.sum()
        return bool(lead > _CLEAR_LEAD * np.sqrt((self.right != other.right).sum()))


def judged_examples(records: Records) -> Indices:
    """The latest, since a head from elsewhere may have been chosen by the earlier ones."""
    return examples(records, held_out=True)[-_MOST_JUDGED:]


def judge(head: Head, network: Network, records: Records, pool: Executor) -> Verdict:
    places = judged_examples(records)
    outputs = rows_of(network.head.weight, head.short_list)
    pairs = np.stack([records["token"][places], records["previous"][places]], 1)
    tokens = np.unique(pairs)
    embeddings, rows = rows_of(network.embedding, tokens), np.searchsorted(tokens, pairs)

    def guess(part: Indices) -> tuple[Indices, Floats]:
        states = records["state"][places[part]].astype(np.float32)
        inputs = np.hstack([states, embeddings[rows[part]].reshape(len(part), -1)])
        logits = Pass(head.tensors, inputs, states).result @ outputs.T
        first = max(0, len(outputs) - _RIVALS)
        return head.short_list[logits.argmax(1)], np.partition(logits, first)[:, first:].copy()

    parts = np.array_split(np.arange(len(places)), len(places) // 256 + 1)
    guesses, logits = map(np.concatenate, zip(*pool.map(guess, parts), strict=True))
    right = guesses == records["top"][places + 1, 0]
    logits = (logits - logits.max(1, keepdims=True)) * network.config.logit_scale
    errors = [np.mean((1 / np.exp(s * logits).sum(1) - right) ** 2) for s in _SHARPNESSES]
    return Verdict(right, float(_SHARPNESSES[np.argmin(errors)]))
