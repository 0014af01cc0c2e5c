"""The fields of each request. Content blocks are checked as they are read, in `content`.

The names and docstrings of these classes appear in /openapi.json.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NotRequired, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server import foreign
from forerun._server.fields import (
    Effort,
    List,
    ModelRequest,
    Object,
    ProgressField,
    RequestBody,
    SamplingFields,
    Stops,
    ThoughtFields,
    refused,
)
from forerun._settings.sizes import TOOL_COUNT


@with_config(ConfigDict(strict=True, extra="allow"))
class AnthropicTurnConfig(TypedDict):
    effort: NotRequired[Effort | None]


# A chat may have very many of these, and a dict costs a small part of what a model does.
@with_config(ConfigDict(strict=True, extra="allow"))
class AnthropicMessage(TypedDict):
    """Only a system message has clear_at and output_config, and may lack content."""

    role: Literal["user", "assistant", "system"]
    content: NotRequired[str | List[Object]]
    clear_at: NotRequired[str | None]
    output_config: NotRequired[AnthropicTurnConfig | None]


class AnthropicTool(RequestBody):
    """A tool with a type of Anthropic's and no input_schema is not offered to the model."""

    harmless = frozenset({"cache_control", "eager_input_streaming"})

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Object | None = None
    input_examples: List[Object] | None = None
    strict: bool | None = None
    defer_loading: bool | None = Field(None, description="The tool is shown from the start.")
    allowed_callers: List[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_options(cls, given: object) -> object:
        if not isinstance(given, dict) or "input_schema" in given:
            return given
        if given.get("type") in (None, "custom", "function"):
            raise ValueError("a tool needs name and input_schema")
        return {"type": given["type"], "name": given.get("name")}

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        is_custom = self.input_schema is not None or self.type in (None, "custom")
        if is_custom and None in (self.name, self.input_schema):
            raise ValueError("a tool needs name and input_schema")
        return self


class AnthropicToolChoice(RequestBody):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _name_goes_with_its_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('give name if, and only if, type is "tool"')
        return self


class AnthropicThinking(RequestBody):
    harmless = frozenset({"block_binding"})  # signatures are never checked

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = Field(None, description='"omitted" puts the thought in the signature.')


class AnthropicFormat(RequestBody):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class AnthropicOutputConfig(RequestBody):
    effort: Effort | None = None
    format: AnthropicFormat | None = None


class AnthropicContextManagement(RequestBody):
    edits: List[Object] | None = Field(None, description="Only keeping all thoughts has an effect.")


def _unless_disabled(given: object) -> object:
    return None if given == {"type": "disabled"} else given


def _pictures_in(content: object) -> Iterator[str]:
    for block in content if isinstance(content, list) else ():
        match block:
            case {"type": "image", "source": {"type": "base64", "data": str(text)}}:
                yield text
            case {"type": "image", "source": {"type": "url", "url": str(text)}}:
                yield text
            case {"source": {"content": inner}} | {"content": inner}:
                yield from _pictures_in(inner)


class AnthropicChat(ModelRequest, SamplingFields, ThoughtFields, ProgressField):
    """What both routes take."""

    chat_fields = ("messages", "system", "tools")
    takes_pictures = True
    # These concern billing, records, routing and caching at Anthropic, and never change an answer.
    harmless = foreign.HARMLESS | {
        *("metadata", "service_tier", "speed", "inference_geo", "billing_policy", "cache_control"),
        *("user_profile_id", "workspace_id", "fallbacks", "fallback_credit_token"),
        *("server_timeout_minutes", "betas", "anthropic_beta", "anthropic_version"),
    }

    messages: List[AnthropicMessage] = Field(min_length=1)
    system: str | List[Object] | None = None
    stream: bool | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[List[AnthropicTool], Field(max_length=TOOL_COUNT)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: AnthropicThinking | None = None
    output_config: AnthropicOutputConfig | None = None
    output_format: AnthropicFormat | None = Field(None, description="Now output_config.format.")
    context_management: AnthropicContextManagement | None = None

    # Anthropic's servers do these. Each is let through with a note.
    container: str | Object | None = None
    mcp_servers: List[Object] | None = None
    diagnostics: Object | None = None
    resumption: Annotated[Object | None, BeforeValidator(_unless_disabled)] = None

    thread: Annotated[None, refused("send the whole chat with each request")] = None

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]
        }
    )

    def pictures(self) -> Iterable[str]:
        return _pictures_in(self.messages)


class MessagesRequest(AnthropicChat):
    max_tokens: int = Field(ge=-1, description="0 only reads the prompt into the cache.")
    compaction: Annotated[None, refused("ask the model for a summary in a message")] = None

    @property
    def streams(self) -> bool:
        return bool(self.stream)


class CountTokensRequest(AnthropicChat):
    max_tokens: int | None = None
    compaction: Object | None = None
