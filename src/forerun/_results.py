"""What calls return."""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the raw model, with the likeliest (id, value) pairs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """Where the time went, in milliseconds. A rate with nothing to measure is None."""

    load_ms: float
    total_ms: float
    ttft_ms: float
    queue_ms: float
    tokenize_ms: float
    prefill_ms: float
    decode_ms: float
    sample_ms: float
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prefill_tps: float | None
    decode_tps: float | None
    total_tps: float | None
    decode_passes: int
    drafted_tokens: int
    accepted_tokens: int
    device_syncs: int
    reasoning_tokens: int = 0  # of the generated tokens, those between a thought's tags
    vision_ms: float = 0.0  # encoding the pictures that were not cached, before the prefill

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return asdict(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """What is new in a stream. The last chunk also has `finish_reason`, `seed` and `stats`.

    `tool_calls` holds OpenAI-style deltas, each with its call's `index`. A call's first delta has
    its id and name; later ones have pieces of its arguments.
    """

    text: str
    tokens: list[int]
    guessed: list[bool]
    logprobs: list[Logprob] | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    seed: int | None = None
    stats: Stats | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A whole answer."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob] | None
    reasoning: str
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    seed: int
    stats: Stats

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant message, ready to append to a chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = copy.deepcopy(self.tool_calls)
        return message

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        fields = asdict(self)
        for entry in fields["logprobs"] or ():
            entry["top"] = [list(pair) for pair in entry["top"]]
        return fields


@dataclass(frozen=True, slots=True, kw_only=True)
class Info:
    """What a model is, and what runs it."""

    source: str
    family: str
    parameters: int
    vocabulary: int
    context: int
    weight_formats: dict[str, int]  # parameters held in each format
    weight_bytes: int
    cache_bytes: int
    backend: str
    device: str
    instruction_set: str | None
    threads: int
    reproducible: bool
    notes: list[str]  # anything that is run differently from what the file or the options say
    draft_head: str | None = None  # where the head that guesses ahead came from
    kv_cache: str | None = None  # the format of keys and values, on the native backend
    capabilities: list[str] = field(default_factory=list)  # such as "tools" and "thinking"
    lora: str | dict[str, str] | None = None  # the adapter of every request; or each name's source
    embedding_size: int | None = None  # the length of a vector, if it embeds

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return asdict(self)
