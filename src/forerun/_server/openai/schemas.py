"""The fields of each request. The ranges of settings are checked later, by `_settings`.

The names and docstrings of these classes appear in /openapi.json.
"""

from typing import Annotated, Any, Literal, NotRequired, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server import limits
from forerun._server.bodies import RequestBody
from forerun._settings.generation import ReasoningEffort, Speculate
from forerun._settings.sizes import TOOL_COUNT

T = TypeVar("T")

Object = dict[str, Any]
_List = Annotated[list[T], Field(fail_fast=True)]  # only the first wrong item gets an error


def _refused(remedy: str) -> BeforeValidator:
    def check(value: object) -> None:
        if value not in (None, "", []):
            raise ValueError(f"this is not supported; {remedy}")

    return BeforeValidator(check)


def _few_guesses(value: list[int]) -> list[int]:
    window, ngram, candidates = value
    if (window + candidates) * (ngram - 1) > limits.LOOKAHEAD_ROWS:
        raise ValueError(
            f"(window + candidates) * (ngram - 1) must be at most {limits.LOOKAHEAD_ROWS}"
        )
    return value


def _first_wrong_bias(given: object) -> object:
    """Leaves only the first entry that is no number, if there is one, to be reported."""
    if isinstance(given, dict):
        for token, bias in given.items():
            if type(bias) is not float and (type(bias) is not int or abs(bias) > 1e300):
                return {token: bias}
    return given


def _refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal" and "refusal" in part:
        return {"type": "text", "text": part["refusal"]}
    return part


_Unsupported = Annotated[None, _refused("leave it out")]
_Legacy = Annotated[None, _refused("use tools and tool_choice")]
_Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
_Top = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_Positive = Annotated[int, Field(ge=1)]
_Lookahead = Annotated[_List[int], Field(min_length=3, max_length=3), AfterValidator(_few_guesses)]


class _Strict(RequestBody):
    """An unknown field might have been meant to change the answer, so it is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")


# A chat may have very many of these two, and a dict costs a small part of what a model does.
@with_config(ConfigDict(extra="ignore"))
class TextPart(TypedDict):
    """A part of the form {"type": "refusal", "refusal": ...} counts as its text."""

    type: Literal["text"]
    text: str


@with_config(ConfigDict(strict=True, extra="allow"))
class Message(TypedDict):
    """Other fields, such as name and reasoning_content, go to the chat template as they are."""

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: NotRequired[str | _List[Annotated[TextPart, BeforeValidator(_refusal_as_text)]] | None]
    tool_calls: NotRequired[_List[Object] | None]
    tool_call_id: NotRequired[str | None]
    audio: NotRequired[_Unsupported]
    function_call: NotRequired[Object | None]


def for_template(messages: list[Message]) -> list[Object]:
    """With the content first, which shows in a template that writes a message as JSON."""
    return [{"content": None, **m} if "content" in m else dict(m) for m in messages]


class NamedSchema(_Strict):
    name: str | None = None
    description: str | None = Field(None, description="Added to the system message.")
    schema_: Object = Field(alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('give json_schema if, and only if, type is "json_schema"')
        return self

    @property
    def description(self) -> str | None:
        return self.json_schema.description if self.json_schema else None

    def as_schema(self) -> Object | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class GenerationRequest(_Strict):
    model: str | None = Field(None, description="Any name: there is one model.")
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    # Settings, under their names in Python.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_first_wrong_bias)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=limits.STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    json_schema: Object | None = None
    regex: str | None = None
    grammar: str | None = None
    speculate: Speculate | None = None
    lookahead: _Lookahead | None = None
    accumulate_tokens: int | None = None


class _TemplateFields(_Strict):
    """What decides a chat's prompt, besides its messages."""

    tools: Annotated[_List[Object], Field(max_length=TOOL_COUNT)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(
        None, description="Only as the opposite of continue_final_message."
    )

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
        return self


class ChatRequest(GenerationRequest, _TemplateFields):
    messages: _List[Message] = Field(min_length=1)
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool | None = None
    top_logprobs: _Top | None = None
    parallel_tool_calls: bool | None = None
    max_reasoning_tokens: int | None = None
    modalities: _List[Literal["text"]] | None = None

    # These concern billing, records and caching at OpenAI, and never change an answer.
    metadata: Object | None = None
    prediction: Object | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Object | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None

    audio: _Unsupported = None
    function_call: _Legacy = None
    functions: _Legacy = None
    moderation: _Unsupported = None
    verbosity: _Unsupported = None
    web_search_options: _Unsupported = None

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]
        }
    )

    @classmethod
    def field_for(cls, setting: str) -> str | None:
        return "messages" if setting == "prompt" else super().field_for(setting)


class CompletionRequest(GenerationRequest):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: _Top | None = None
    echo: bool | None = None
    best_of: int | None = Field(None, description="Only if it equals n.")
    suffix: _Unsupported = None

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})


class TokenizeRequest(_TemplateFields):
    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content", "text"))
    add_special_tokens: bool | None = None
    messages: _List[Message] | None = None

    @model_validator(mode="after")
    def _is_text_or_chat(self) -> Self:
        of_chat = [getattr(self, name) for name in ("messages", *_TemplateFields.model_fields)]
        is_text = self.prompt is not None and all(value is None for value in of_chat)
        is_chat = self.messages and (self.prompt, self.add_special_tokens) == (None, None)
        if not is_text and not is_chat:
            raise ValueError(
                "give either prompt (and perhaps add_special_tokens) or messages (and perhaps "
                "tools and the settings of the chat template)"
            )
        return self


class DetokenizeRequest(_Strict):
    model: str | None = None
    tokens: _List[int]
