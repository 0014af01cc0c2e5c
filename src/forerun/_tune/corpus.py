"""The text that a model has written, as one array with a record for each token."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._models.weight import Weight

TOP = 16  # tokens of the model's distribution that are kept
LARGEST_HALF = 65504

Records = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]


def record_type(hidden_size: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("token", "<i4"),
            ("previous", "<i4"),  # the token before it, which may be the prompt's
            ("top", "<i4", TOP),  # the likeliest tokens in its place, the best first
            ("logprobs", "<f2", TOP),  # theirs
            ("state", "<f2", hidden_size),  # the hidden state that gave it
            ("continued", "?"),  # the next record is the next token of the same text
            ("held_out", "?"),  # never trained on
        ],
        align=True,
    )


def examples(records: Records, *, held_out: bool) -> Indices:
    """The records from which the next one can be guessed."""
    return np.flatnonzero(records["continued"] & (records["held_out"] == held_out))


def token_weights(records: Records, vocab_size: int) -> NDArray[np.float64]:
    """How much each token deserves a place on the short list."""
    known = ~records["held_out"]
    # The root gives a say to tokens that were only near the top, and so to more topics.
    weights = np.exp(records["logprobs"][known].astype(np.float32) / 2)
    scores = np.bincount(records["top"][known].ravel(), weights.ravel(), vocab_size)
    # Tokenizers tend to number common tokens first, which settles what the text leaves open.
    return np.asarray(np.sqrt((scores + 0.1) / np.sqrt(np.arange(vocab_size) + 2000)))


def rows_of(table: Weight, tokens: Indices) -> Floats:
    """Of the model's embedding or output matrix."""
    rows = np.empty((len(tokens), table.shape[1]), np.float32)
    picked = replace(table, shape=rows.shape, picked=tuple(tokens.tolist()))
    for start in range(0, len(rows), 1024):
        rows[start : start + 1024] = picked.floats(start, min(start + 1024, len(rows)))
    return rows
