"""An exported program: one sequence at a time, in one contiguous cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun._backends.exported.manifest import Manifest
from forerun._backends.protocol import Feature

NO_TOKEN = -1  # pads `history`, which cannot be empty


class SamplerInputs(NamedTuple):
    """What a program's own sampler takes. Its counts are state that it carries."""

    settings: NDArray[np.float32]  # (len(SETTINGS),)
    logit_bias: NDArray[np.float32]  # (vocabulary,)
    noise_keys: NDArray[np.int64]  # (outputs, 2)
    token_mask: NDArray[np.int32]  # (outputs, words): a bit for each allowed token
    reset: NDArray[np.bool_]  # (1,): forget the counts first
    history: NDArray[np.int64]  # (n,): tokens to count before sampling
    is_prompt: NDArray[np.bool_]  # (n,): whether each is of the prompt, or else of the output


class Rows(NamedTuple):
    """One pass. Row i is stored in cell start + i."""

    start: int
    tokens: list[int]
    parents: list[int]  # for each row an earlier one, or -1 for what is in the cache
    outputs: int  # results are wanted for this many at the end; at least 1


SampleCall = Callable[
    [NDArray[np.float32], SamplerInputs], int
]  # from one row of logits to a token


class Program(Protocol):
    runtime: str
    manifest: Manifest
    lacks: dict[Feature, str]
    threads: int
    file_bytes: int
    most_rows: int  # in a pass,
    most_outputs: int  # and of those with results
    sample: SampleCall | None  # its sampler, if that is a call of its own

    def run(self, rows: Rows, sampler: SamplerInputs | None) -> NDArray[Any]:
        """A row of logits for each output; or, if it lacks logits, the token that it samples."""

    def move(self, sources: Sequence[int], start: int) -> None:
        """Moves these cells of the cache to `start` and on. Only a tree needs it."""

    def set_interrupted(self, interrupted: bool) -> None: ...
