"""An exported program: one sequence at a time, in one contiguous cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun._backends.exported.manifest import Manifest
from forerun._backends.protocol import Feature

NO_TOKEN = -1  # pads `history`, which cannot be empty


class SamplerInputs(NamedTuple):
    """The inputs of a program's own sampler. The program keeps the penalty counts as state."""

    settings: NDArray[np.float32]  # (len(SETTINGS),)
    logit_bias: NDArray[np.float32]  # (vocab_size,)
    noise_keys: NDArray[np.int64]  # (outputs, 2)
    token_mask: NDArray[np.int32]  # (outputs, words): a bit for each allowed token
    reset: NDArray[np.bool_]  # (1,): forget the counts first
    history: NDArray[np.int64]  # (n,): tokens to count before sampling
    is_prompt: NDArray[np.bool_]  # (n,): whether each is a prompt token or an output token


class Rows(NamedTuple):
    """One pass. Row i's keys and values are stored in cell start + i of the cache."""

    start: int
    tokens: list[int]
    parents: list[int]  # each row's parent row, or -1 if it directly follows the cached tokens
    outputs: int  # how many of the last rows need a result; at least 1


# Samples a token from one row of logits.
SampleCall = Callable[[NDArray[np.float32], SamplerInputs], int]


class Program(Protocol):
    runtime: str
    manifest: Manifest
    lacks: dict[Feature, str]
    threads: int
    file_bytes: int
    most_rows: int  # the most rows in one pass
    most_outputs: int  # the most rows of one pass that can give a result
    sample: SampleCall | None  # the program's sampler, if it is a separate method

    def run(self, rows: Rows, sampler: SamplerInputs | None) -> NDArray[Any]:
        """For each output row: its logits, or its sampled token if the program lacks logits."""

    def move(self, sources: Sequence[int], start: int) -> None:
        """Moves these cache cells to consecutive cells from `start`. Only tree drafts need it."""

    def set_interrupted(self, interrupted: bool) -> None: ...
