"""What happens to a request, in terms that belong to no protocol.

A request has one or more outputs, and each output is a series of events. A generated output has
`PrefillProgress`, then each `Token` followed by whatever that token completes, then `End`. A scored
output has `ScoredTokens` or `LogitRows`. A text that is embedded has one `Embedded`, and a document
that is reranked one `Ranked`. Any output may stop early with a `Failure`.

The engine's thread makes several events for each token, so they are not frozen: that is slower.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from forerun._errors import ForerunError
from forerun._results import Chunk, FinishReason, Logprob, Result, Stats

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EndCause = Literal[
    "end_token", "stop_string", "grammar_complete", "tool_calls", "max_tokens", "context_full"
]
_FINISH_REASONS: dict[EndCause, FinishReason] = {
    "end_token": "stop",
    "stop_string": "stop",
    "grammar_complete": "stop",
    "tool_calls": "tool_calls",
    "max_tokens": "length",
    "context_full": "length",
}


@dataclass(slots=True)
class PrefillProgress:
    """Sent before each chunk of the prompt is computed. Cached tokens count as done."""

    done: int
    total: int


@dataclass(slots=True)
class Token:
    """A generated token. Its text comes separately, and may be held back for a few tokens."""

    id: int
    guessed: bool
    logprob: Logprob | None


@dataclass(slots=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(slots=True)
class Thought:
    """The next piece of the reasoning that comes before the answer."""

    text: str


@dataclass(slots=True)
class ToolCall:
    """A call begins. `index` counts the calls of this output from 0."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class ToolArguments:
    """The next piece of a call's arguments, which add up to a JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class End:
    """A generated output is complete. `stop_string` is the one that ended it, if any did."""

    cause: EndCause
    stop_string: str | None
    seed: int
    stats: Stats

    @property
    def finish_reason(self) -> FinishReason:
        return _FINISH_REASONS[self.cause]


@dataclass(slots=True)
class ScoredTokens:
    """The log probabilities of the next few tokens of a given text."""

    logprobs: list[Logprob]


@dataclass(slots=True)
class LogitRows:
    """The raw logits that follow each of the next few tokens of a given text."""

    rows: "NDArray[np.float32]"


@dataclass(slots=True)
class Embedded:
    """A text's vector. `tokens` counts all that the model read, prompt and special tokens too."""

    vector: "NDArray[np.float32]"
    tokens: int
    truncated: bool


@dataclass(slots=True)
class Ranked:
    """The raw score of a document for a query. `tokens` counts the two together."""

    score: float
    tokens: int
    truncated: bool


@dataclass(slots=True)
class Failure:
    """The output has ended with an error. The request's other outputs go on."""

    error: ForerunError


Event = (
    PrefillProgress
    | Token
    | Text
    | Thought
    | ToolCall
    | ToolArguments
    | End
    | ScoredTokens
    | LogitRows
    | Embedded
    | Ranked
    | Failure
)
Only = TypeVar("Only", Embedded, Ranked)


def raise_if_failed(events: Sequence[Event]) -> None:
    if events and isinstance(last := events[-1], Failure):
        raise last.error


def only_event(events: Sequence[Event], kind: type[Only]) -> Only:
    """The result of an embedded or reranked output, or else it raises the error that ended it."""
    raise_if_failed(events)
    (event,) = events
    assert isinstance(event, kind)
    return event


def chunk_of(events: Iterable[Event]) -> Chunk:
    """Folds consecutive events of a generated output. The chunk may have no tokens."""
    text = reasoning = ""
    tokens, guessed, logprobs = [], [], []
    calls: dict[int, dict[str, Any]] = {}
    end: End | None = None
    for event in events:
        if isinstance(event, Token):
            tokens.append(event.id)
            guessed.append(event.guessed)
            if event.logprob:
                logprobs.append(event.logprob)
        elif isinstance(event, Text):
            text += event.text
        elif isinstance(event, Thought):
            reasoning += event.text
        elif isinstance(event, ToolCall):
            head = {"index": event.index, "id": event.id, "type": "function"}
            calls[event.index] = head | {"function": {"name": event.name, "arguments": ""}}
        elif isinstance(event, ToolArguments):
            begun_earlier = {"index": event.index, "function": {"arguments": ""}}
            calls.setdefault(event.index, begun_earlier)["function"]["arguments"] += event.text
        elif isinstance(event, End):
            end = event
    return Chunk(
        text=text,
        tokens=tokens,
        guessed=guessed,
        logprobs=logprobs or None,
        reasoning=reasoning,
        tool_calls=list(calls.values()),
        finish_reason=end.finish_reason if end else None,
        seed=end.seed if end else None,
        stats=end.stats if end else None,
    )


def result_of(events: Sequence[Event]) -> Result:
    """Folds all the events of a generated output, or raises the error that ended it."""
    raise_if_failed(events)
    whole, end = chunk_of(events), events[-1]
    assert isinstance(end, End)
    return Result(
        text=whole.text,
        tokens=whole.tokens,
        logprobs=whole.logprobs,
        reasoning=whole.reasoning,
        tool_calls=[
            {key: call[key] for key in ("id", "type", "function")} for call in whole.tool_calls
        ],
        finish_reason=end.finish_reason,
        seed=end.seed,
        stats=end.stats,
    )


def logprobs_of(events: Sequence[Event]) -> list[Logprob]:
    """Folds all the events of a scored output, or raises the error that ended it."""
    raise_if_failed(events)
    return [
        entry for event in events if isinstance(event, ScoredTokens) for entry in event.logprobs
    ]
