"""The step, and the one small interface through which the engine runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

LAST_SAMPLE = -1  # as a token: what the span's sampler chose last, which the host has not read

RawLogprob = tuple[float, list[tuple[int, float]]]  # the token's value, then the likeliest tokens

# What an exported program may lack: rows of logits, drafts that branch, and going back to an
# earlier position, which every draft and the prefix cache need.
Feature = Literal["logits", "trees", "rewinding"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one sequence's tokens are chosen."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: list[tuple[int, float]]
    noise_seed: int  # 64 bits that, with an output position and a token, decide the noise


class Sampler(Protocol):
    """One sequence's settings and penalty counts, in the backend. It counts what it samples."""

    def push(self, token: int, /) -> None:
        """Counts a token as the next of the output, though it was chosen elsewhere."""

    def rewind(self, length: int, /) -> None:
        """Forgets all but the first `length` tokens of the output."""


@dataclass(slots=True)
class Draft:
    """A tree of guesses. Each sits one position after its parent, and sees only its ancestors."""

    tokens: list[int]
    parents: list[int]  # for each token an earlier one, or -1 for the last row of the chain
    lookahead_rows: int = (
        0  # this many at the end are never accepted; their greedy successors are wanted
    )

    @property
    def guesses(self) -> int:
        return len(self.tokens) - self.lookahead_rows

    def depths(self) -> list[int]:
        """Of the chain's last row, which is 0, and then of each token."""
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent + 1] + 1)
        return depths


@dataclass(slots=True)
class Span:
    """One sequence's rows in a step: a chain of known tokens, and perhaps a draft after it.

    With a sampler, the chain's last row is sampled, and then each guess that matches the sample
    before it. The keys and values of the chain and of those guesses end up in `pages`.
    """

    pages: list[int]  # enough for the chain and the deepest guess; good only until submit returns
    start: int  # the position of the chain's first token
    tokens: list[int]
    sampler: Sampler | None = None
    draft: Draft | None = None
    # Allowed tokens after the chain, then after each guess: a bit each, in 32-bit words.
    masks: bytes | None = None
    top_logprobs: int | None = None  # None: no logprobs
    read_rows: int = 0  # without a sampler: how many of the chain's last rows to read,
    targets: list[int] = field(default_factory=list)  # as these tokens' logprobs, else as logits


@dataclass(slots=True)
class Outcome:
    """What came of a span."""

    tokens: list[int]  # the accepted guesses, then one more; empty without a sampler
    logprobs: list[RawLogprob]  # for each token, or each target
    lookahead_tokens: list[int]
    sample_seconds: float
    broken: bool = False  # no logit was finite, so the last token means nothing
    logits: "NDArray[np.float32] | None" = None


class Interrupted(Exception):
    """A step was given up. Its rows' keys and values are not to be trusted."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    name: str
    device: str
    instruction_set: str | None
    threads: int
    reproducible: bool
    weight_formats: dict[str, int]
    weight_bytes: int
    notes: list[str]
    page_tokens: int
    page_bytes: int
    pages: int
    most_sequences: int  # in one step, and so also the most samplers in use by running sequences
    accumulate_tokens: int  # the default
    most_draft_rows: int | None = None  # if set, each also takes room in the sequence's pages
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # and why


class Backend(Protocol):
    """Used by one thread at a time, apart from `set_interrupted`. Work happens in call order."""

    @property
    def capabilities(self) -> Capabilities: ...

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        """The backend takes its resources back when the sampler is dropped."""

    def copy_page(self, source: int, target: int) -> None: ...

    def submit(self, spans: list[Span]) -> Any:
        """Starts a step and returns its ticket. A step with a draft is read before the next."""

    def read(self, tickets: list[Any]) -> list[list[Outcome]]:
        """Waits once, for all the steps in flight: for each an outcome per span."""

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, `submit` may give up with Interrupted."""
