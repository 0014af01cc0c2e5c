"""The fields of each request. The ranges of settings are checked later, by `_settings`.

The names and docstrings of these classes appear in /openapi.json.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NotRequired, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server import foreign, limits
from forerun._server.fields import (
    Effort,
    List,
    ModelRequest,
    MostTokens,
    Object,
    ProgressField,
    RequestBody,
    SamplingFields,
    ThoughtFields,
    TopLogprobs,
    Unsupported,
    Use,
    refused,
)
from forerun._server.pictures import urls_in
from forerun._server.retrieval import EmbeddingFields, Inputs
from forerun._settings.sizes import TOOL_COUNT


def _in_usual_form(part: object) -> object:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "text" | "image_url" as kind, **fields}:
            if kind not in fields:
                raise ValueError(f"a part of the type {kind} needs the field {kind}")
            return {"type": kind, kind: fields[kind]}  # some clients send the other as null
        case {"type": "image" | "input_image"}:
            raise ValueError('a picture must be a part of the type "image_url", with a data URL')
    return part


_Legacy = Annotated[None, refused("use tools and tool_choice")]
_Budget = Annotated[int, Field(ge=-1)]


# A chat may have very many of these three, and a dict costs a small part of what a model does.
@with_config(ConfigDict(strict=True, extra="ignore"))
class PictureUrl(TypedDict):
    """Only a data URL, such as "data:image/png;base64,...". The detail has no effect."""

    url: str
    detail: NotRequired[str | None]


@with_config(ConfigDict(extra="ignore"))
class ContentPart(TypedDict):
    """It has the field that its type names. {"type": "refusal", "refusal": ...} counts as text."""

    type: Literal["text", "image_url"]
    text: NotRequired[str]
    image_url: NotRequired[PictureUrl]


_Part = Annotated[ContentPart, BeforeValidator(_in_usual_form)]


@with_config(ConfigDict(strict=True, extra="allow"))
class Message(TypedDict):
    """Other fields, such as name and reasoning_content, go to the chat template as they are."""

    role: Literal["developer", "system", "user", "assistant", "tool", "function"]
    content: NotRequired[str | List[_Part] | None]
    tool_calls: NotRequired[List[Object] | None]
    tool_call_id: NotRequired[str | None]
    audio: NotRequired[Unsupported]
    function_call: NotRequired[Object | None]


def for_template(messages: list[Message]) -> list[Object]:
    """With the content first, which shows in a template that writes a message as JSON."""
    return [{"content": None, **m} if "content" in m else dict(m) for m in messages]


class NamedSchema(RequestBody):
    name: str | None = None
    description: str | None = Field(None, description="Added to the system message.")
    schema_: Object = Field(alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Object | None = Field(None, alias="schema", description="llama.cpp's place for it.")

    lacking = foreign.LACKING

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if self.schema_ is not None:
            if self.type == "text" or self.json_schema:
                raise ValueError('schema needs a type other than "text", and no json_schema')
        elif (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('give json_schema if, and only if, type is "json_schema"')
        return self

    @property
    def description(self) -> str | None:
        return self.json_schema.description if self.json_schema else None

    def as_schema(self) -> Object | None:
        if self.json_schema:
            return self.json_schema.schema_
        if self.schema_ is not None:
            return self.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(RequestBody):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class GenerationRequest(ModelRequest, SamplingFields, ProgressField):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = None
    n_predict: MostTokens | None = Field(None, description="Another name for max_tokens.")
    num_predict: MostTokens | None = Field(None, description="Likewise.")
    max_new_tokens: MostTokens | None = Field(None, description="Likewise.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    @property
    def streams(self) -> bool:
        return bool(self.stream)


class TemplateFields(RequestBody):
    """What decides a chat's prompt, besides its messages."""

    tools: Annotated[List[Object], Field(max_length=TOOL_COUNT)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(
        None, description="Only as the opposite of continue_final_message."
    )

    @model_validator(mode="after")
    def _opens_or_continues(self) -> Self:
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
        return self


class ChatRequest(GenerationRequest, TemplateFields, ThoughtFields):
    takes_pictures = True

    messages: List[Message] = Field(min_length=1)
    max_tokens: MostTokens | None = None
    max_completion_tokens: MostTokens | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    parallel_tool_calls: bool | None = None
    modalities: List[Literal["text"]] | None = None
    reasoning_budget_tokens: _Budget | None = Field(
        None, description="llama.cpp's name for max_reasoning_tokens."
    )
    thinking_budget_tokens: _Budget | None = Field(None, description="Likewise.")

    # These concern billing, records and caching at OpenAI, and never change an answer.
    metadata: Object | None = None
    prediction: Object | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Object | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None

    audio: Unsupported = None
    function_call: _Legacy = None
    functions: _Legacy = None
    moderation: Unsupported = None
    suffix: Annotated[None, refused("a chat has no middle to fill in; use /v1/completions")] = None
    verbosity: Annotated[None, refused("leave it out", "medium")] = None
    web_search_options: Unsupported = None

    lacking = foreign.LACKING | dict.fromkeys(
        ("reasoning", "thinking", "think", "enable_thinking"),
        foreign.Lacking(remedy='use reasoning_effort, which may be "none"'),
    )

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]
        }
    )

    def pictures(self) -> Iterable[str]:
        return urls_in(self.messages)

    @classmethod
    def field_for(cls, setting: str) -> str | None:
        return "messages" if setting == "prompt" else super().field_for(setting)


class CompletionRequest(GenerationRequest):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: Annotated[int, Field(ge=0)] | Literal[-1] | None = None
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: int | None = Field(None, description="Only if it equals n.")
    suffix: str | None = Field(None, description="Fill in the middle between prompt and this.")

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})


class TokenizeRequest(ModelRequest, TemplateFields):
    lacking = {"chat_template": foreign.LACKING["chat_template"]}  # noqa: RUF012
    takes_pictures = True

    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content", "text"))
    add_special_tokens: bool | None = None
    messages: List[Message] | None = None

    def pictures(self) -> Iterable[str]:
        return urls_in(self.messages or ())

    @property
    def use(self) -> Use | None:
        return "completion" if self.messages else None

    @model_validator(mode="after")
    def _is_text_or_chat(self) -> Self:
        of_chat = [getattr(self, name) for name in ("messages", *TemplateFields.model_fields)]
        is_text = self.prompt is not None and all(value is None for value in of_chat)
        is_chat = self.messages and (self.prompt, self.add_special_tokens) == (None, None)
        if not is_text and not is_chat:
            raise ValueError(
                "give either prompt (and perhaps add_special_tokens) or messages (and perhaps "
                "tools and the settings of the chat template)"
            )
        return self


class DetokenizeRequest(ModelRequest):
    tokens: List[int]

    @property
    def use(self) -> None:
        return None


class EmbeddingRequest(EmbeddingFields):
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello", "Goodbye"]}]})
