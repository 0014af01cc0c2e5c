"""The settings of one generation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from forerun._errors import setting_error
from forerun._settings import sizes
from forerun._settings.fields import SWITCH, Kind, checked, declare, need, number, one_of, whole
from forerun._settings.structure import CONSTRAINTS, GRAMMAR, REGEX, SCHEMA, TOOL_CHOICE, TOOLS

MAX_LOOKAHEAD_CELLS = 4096  # each cell of the window is a row in every pass, with its own logits

Speculate = Literal["auto", "off", "ngram", "lookahead", "draft", "head"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high"]


class Settings(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and the like. None means the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    suffix: str | None
    lora: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    reasoning_effort: ReasoningEffort | None
    max_reasoning_tokens: int | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    speculate: Speculate | None
    lookahead: tuple[int, int, int] | None
    accumulate_tokens: int | None


def _logit_bias(value: Any) -> dict[int, float]:
    need(isinstance(value, Mapping))
    token, bias = whole(0).convert, number(-100, 100).convert
    return {token(int(key) if isinstance(key, str) else key): bias(value[key]) for key in value}


def _stop(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    need(isinstance(stops, Sequence))
    sizes.require_at_most("stop", len(stops), sizes.STOP_COUNT, "strings")
    need(all(isinstance(stop, str) and stop for stop in stops))
    sizes.require_at_most("stop", sum(map(len, stops)), sizes.CHARACTERS, "characters")
    return tuple(stops)


def _text(value: Any) -> str:
    need(isinstance(value, str))
    return str(value)


def _keywords(value: Any) -> dict[str, Any]:
    need(isinstance(value, Mapping))
    sizes.require_few_values("chat_template_kwargs", value)
    need(all(isinstance(key, str) for key in value))
    if value.get("continue_final_message"):  # to transformers too it is an option, not a variable
        message = "continue_final_message is a setting of its own, not one of chat_template_kwargs"
        raise setting_error("chat_template_kwargs", message)
    if refused := {"messages", "tools", "chat_template"} & value.keys():
        message = f"chat_template_kwargs cannot set {min(refused)!r}; leave it out"
        raise setting_error("chat_template_kwargs", message)
    return dict(value)


def _lookahead(value: Any) -> tuple[int, int, int]:
    need(isinstance(value, Sequence))
    window, ngram, candidates = (
        whole(lowest).convert(part) for lowest, part in zip((0, 2, 1), value, strict=True)
    )
    need(window * (ngram - 1) <= MAX_LOOKAHEAD_CELLS)
    return window, ngram, candidates


_LOGIT_BIAS = Kind(
    "a mapping from token ids to numbers from -100 to 100",
    _logit_bias,
    json.loads,
    "JSON|FILE",
    in_file=True,
)
_STOP = Kind("a non-empty string or a list of them", _stop, repeated=True)
KEYWORDS = Kind("a mapping from names to values", _keywords, json.loads, "JSON|FILE", in_file=True)
_LOOKAHEAD = Kind(
    "(window, ngram, candidates) with window >= 0, ngram >= 2, candidates >= 1 and "
    f"window * (ngram - 1) <= {MAX_LOOKAHEAD_CELLS}",
    _lookahead,
    lambda text: [int(part) for part in text.split(",")],
    "W,N,G",
)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    max_tokens: int | None = declare(
        None, whole(1), "most tokens to generate (default: until the text or the context ends)"
    )
    temperature: float = declare(0.7, number(0, 1e6), "randomness; 0 is greedy")
    top_k: int = declare(0, whole(0), "keep the likeliest N tokens; 0 is off")
    top_p: float = declare(
        1.0, number(0, 1), "keep the likeliest tokens that add up to this share; 1 is off"
    )
    min_p: float = declare(
        0.0, number(0, 1), "drop tokens below this share of the likeliest; 0 is off"
    )
    repetition_penalty: float = declare(
        1.0, number(1e-6, 1e6), "scale down tokens in the prompt or the output; 1 is off"
    )
    frequency_penalty: float = declare(
        0.0, number(-1e6, 1e6), "subtract this for each time a token was generated; 0 is off"
    )
    presence_penalty: float = declare(
        0.0, number(-1e6, 1e6), "subtract this once if a token was generated; 0 is off"
    )
    logit_bias: dict[int, float] | None = declare(
        None, _LOGIT_BIAS, 'add to logits by token id, such as {"198": -100}'
    )
    seed: int | None = declare(
        None, whole(-(2**63), 2**64 - 1), "one seed gives one text (default: a fresh one)"
    )
    stop: tuple[str, ...] = declare((), _STOP, "end the text before this string; may be repeated")
    ignore_eos: bool = declare(False, SWITCH, "go on past end-of-text tokens")
    logprobs: int | None = declare(
        None, whole(0), "give each token's log probability and its N likeliest rivals"
    )
    suffix: str | None = declare(
        None, Kind("a string", _text), "fill in the middle between a raw prompt and this text"
    )
    lora: str | None = declare(
        None, Kind("a name", _text, metavar="NAME"), "which of the loaded adapters to use"
    )
    chat_template_kwargs: dict[str, Any] | None = declare(
        None, KEYWORDS, "variables for the chat template"
    )
    continue_final_message: bool = declare(
        False, SWITCH, "go on with the last message, an assistant's, instead of opening a new turn"
    )
    reasoning_effort: ReasoningEffort | None = declare(
        None,
        one_of(*get_args(ReasoningEffort)),
        "how much to think before answering (default: as the chat template has it)",
    )
    max_reasoning_tokens: int | None = declare(
        None, whole(0), "close the thought after this many tokens, and go on to the answer"
    )
    json_schema: dict[str, Any] | None = declare(
        None, SCHEMA, 'answer in JSON that fits this schema; {"type": "object"} is any object'
    )
    regex: str | None = declare(None, REGEX, "answer in text that matches this, as a whole")
    grammar: str | None = declare(None, GRAMMAR, "answer in text of this Lark or GBNF grammar")
    tools: list[dict[str, Any]] | None = declare(
        None, TOOLS, "functions that the model may call, as in the OpenAI API"
    )
    tool_choice: str | dict[str, Any] = declare(
        "auto", TOOL_CHOICE, "whether the model has to call a tool, and which"
    )
    parallel_tool_calls: bool = declare(True, SWITCH, "allow several calls in one answer")
    speculate: Speculate = declare(
        "auto",
        one_of(*get_args(Speculate)),
        "how to guess ahead; it never changes the text",
    )
    lookahead: tuple[int, int, int] = declare(
        (4, 5, 4), _LOOKAHEAD, "window, n-gram length and candidates of lookahead decoding"
    )
    accumulate_tokens: int | None = declare(
        None,
        whole(1),
        "tokens gathered before they are read (default: 8 on an accelerator, else 1)",
    )

    @property
    def constraint(self) -> str | None:
        """The name of the setting that constrains the answer. Raises if there are several."""
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            message = f"{' and '.join(given)} cannot be used together; give one of them"
            raise setting_error(given[0], message)
        return given[0] if given else None


def check_settings(given: Mapping[str, object]) -> dict[str, Any]:
    return checked(GenerationSettings, given, "setting")


def resolve_settings(*layers: Mapping[str, object]) -> GenerationSettings:
    """Later layers override earlier ones; the defaults above fill the rest."""
    values: dict[str, Any] = {}
    for layer in layers:
        values |= check_settings(layer)
    return GenerationSettings(**values)
