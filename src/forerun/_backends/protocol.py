"""The step, and the one small interface through which the engine runs it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from forerun._cache.layout import CacheLayout
from forerun._cache.pool import PageMemory
from forerun._cache.prompt import NO_ADAPTER
from forerun._cache.recurrence import NO_STATE

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

LAST_SAMPLE = -1  # stands for the token that the span's sampler chose last, not yet read back

RawLogprob = tuple[float, list[tuple[int, float]]]  # the token's value, then the likeliest tokens

# What an exported program may not support: returning logits, checking drafts that branch, and
# going back to an earlier position. Every draft and the prefix cache need the last of these.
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
    """One sequence's settings and penalty counts, kept in the backend.

    Tokens that it samples are counted without being pushed.
    """

    def push(self, token: int, /) -> None:
        """Counts a token as the next of the output, though it was chosen elsewhere."""

    def rewind(self, length: int, /) -> None:
        """Forgets all but the first `length` tokens of the output."""


@dataclass(slots=True)
class Draft:
    """A tree of guesses. Each sits one position after its parent, and sees only its ancestors."""

    tokens: list[int]
    parents: list[int]  # for each token an earlier one, or -1 for the last row of the chain
    # This many tokens at the end are the lookahead window. They are never accepted; the greedy
    # token after each one is reported instead.
    lookahead_rows: int = 0

    @property
    def guesses(self) -> int:
        return len(self.tokens) - self.lookahead_rows

    def depths(self) -> list[int]:
        """The depth of the chain's last row, which is 0, and then that of each token."""
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent + 1] + 1)
        return depths


@dataclass(slots=True)
class Sample:
    """Samples after the chain's last row, and then after each guess that matched a sample.

    The keys and values of those accepted guesses are committed to the span's pages.
    """

    kind: ClassVar[str] = "sample"
    sampler: Sampler
    draft: Draft | None = None
    # The tokens allowed after the chain, then after each guess: a bit each, in 32-bit words.
    masks: bytes | None = None
    top_logprobs: int | None = None  # None: no logprobs
    hidden_states: bool = False  # also return the state that gave each token


@dataclass(slots=True)
class Scores:
    """The logprob of a target token after each of the chain's last rows."""

    kind: ClassVar[str] = "scores"
    targets: list[int]
    top_logprobs: int = 0

    @property
    def rows(self) -> int:
        return len(self.targets)


@dataclass(slots=True)
class Logits:
    """The logits of the chain's last rows."""

    kind: ClassVar[str] = "logits"
    rows: int


@dataclass(slots=True)
class HiddenStates:
    """The states of the chain's last rows, after the final norm. The head is not run for them."""

    kind: ClassVar[str] = "hidden_states"
    rows: int
    pooled: bool = False  # only their mean is wanted


@dataclass(slots=True)
class Span:
    """One sequence's rows in a step: a chain of known tokens, and what is wanted of them.

    A row has three numbers, which agree in plain text. Its *slot* is its place in the sequence's
    cache. It sees the slots below its *bound*. Its *position* is what rope, or a table of
    positions, is given.
    """

    # For each cache group, pages for the chain and the deepest guess. The engine may change these
    # lists once `submit` has returned.
    tables: list[list[int]]
    start: int  # the slot of the chain's first token
    tokens: list[int]
    want: Sample | Scores | Logits | HiddenStates | None = None  # None: only fill the cache
    positions: list[int] | None = None  # for each token; by default its slot
    bounds: list[int] | None = None  # each from its slot + 1, the default, to the chain's end
    # The slot of its recurrent state, which stands at `start`; at 0, the slot's content is ignored.
    # The step takes it past the chain and the accepted guesses, in place.
    state: int = NO_STATE
    # The rest is for the native backend alone. First, for each token, two numbers: from its
    # position to those on a multimodal rope's second and third axes.
    offsets: list[int] | None = None
    # Floats for some of its rows, such as a picture's: the first token's index, and a row for each.
    supplied: "Sequence[tuple[int, NDArray[np.float32]]]" = ()
    adapter: int = NO_ADAPTER

    @property
    def sample(self) -> Sample | None:
        return self.want if isinstance(self.want, Sample) else None

    @property
    def draft(self) -> Draft | None:
        return self.want.draft if isinstance(self.want, Sample) else None

    @property
    def read_rows(self) -> int:
        """How many of the chain's last rows are wanted for anything but a sample."""
        return 0 if self.want is None or isinstance(self.want, Sample) else self.want.rows


@dataclass(slots=True)
class Outcome:
    """What came of a span. Only the fields for what it wanted are filled."""

    tokens: list[int] = field(default_factory=list)  # the accepted guesses, then one more
    logprobs: list[RawLogprob] = field(default_factory=list)  # for each token, or each target
    lookahead_tokens: list[int] = field(default_factory=list)
    sample_seconds: float = 0.0
    broken: bool = False  # no logit was finite, so the last token or the scores mean nothing
    why_broken: str = (
        "the model gave no finite logit; its weights may be damaged, so download or convert it "
        "again"
    )
    logits: "NDArray[np.float32] | None" = None  # (rows, vocab_size)
    hidden_states: "NDArray[np.float32] | None" = None  # (rows, tokens or 1, hidden_size)


@dataclass(slots=True)
class HeadRow:
    """A token that the model has not read, after which the draft head is to guess.

    It is the text's last token, which goes with the hidden state that the sampler kept from its
    last step; or else a guess, which goes with the state that the head gave for its parent.
    """

    sampler: Sampler
    tables: list[list[int]]
    slot: int  # of the text's last token. All before it are in the cache
    token: int
    previous_token: int
    parent: int  # -1, or the number of a row in an earlier call
    extra_tokens: list[int]  # to be scored too, though they are not on the head's short list
    shift: int = 0  # from the slot to the position, which a picture may have left behind


Guesses = list[tuple[int, float]]  # tokens with their chances in the head's view, the best first


class Interrupted(Exception):
    """A step was given up. Its keys, values and recurrent states are not to be trusted."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend is, how much it holds, and which features it does not support."""

    name: str
    device: str
    instruction_set: str | None
    threads: int
    reproducible: bool
    weight_formats: dict[str, int]
    weight_bytes: int
    weights_key: Hashable = field(default_factory=object)  # equal if they map the same memory
    notes: list[str]
    cache: CacheLayout
    kv_cache: str | None = None  # its format, where the option decides that
    most_sequences: int  # in one step, and so also the most samplers in use by running sequences
    accumulate_tokens: int  # the default
    most_draft_rows: int | None = None  # if set, every row of a draft also takes a cache slot
    draft_head: str | None = None  # the source of the one that it runs
    short_list: frozenset[int] = frozenset()  # of that head
    lora: str | dict[str, str] | None = None  # the sources of its adapters, as in the option
    lacks: Mapping[Feature, str] = field(default_factory=dict)  # each with the reason


class Backend(PageMemory, Protocol):
    """Used by one thread at a time, apart from `set_interrupted`. Work happens in call order."""

    @property
    def capabilities(self) -> Capabilities: ...

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        """The backend takes its resources back when the sampler is dropped."""

    def submit(self, spans: list[Span]) -> Any:
        """Starts a step and returns its ticket. A step with a draft is read before the next."""

    def read(self, tickets: list[Any]) -> list[list[Outcome]]:
        """Waits once for all these steps. Returns, for each step, an outcome for each span."""

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, `submit` may give up with Interrupted."""


class HeadBackend(Protocol):
    """What a backend adds if its capabilities name a draft head."""

    def guess(self, rows: list[HeadRow], count: int) -> list[Guesses]:
        """Runs the draft head once, when every step has been read.

        Rows are numbered on through the calls, from 0 in a call where none has a parent.
        Returns up to `count` guesses for each row, ranked with its sampler's settings and noise.
        """
