"""The fields of each request. The ranges of settings are checked later, by `_settings`.

The names and docstrings of these classes appear in /openapi.json.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, cast

from pydantic import ConfigDict, Field, model_validator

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
    refused,
)
from forerun._server.responses.items import Item, pictures_in
from forerun._server.responses.tool_schemas import Tools
from forerun._settings.sizes import TOOL_COUNT

INPUT_ITEMS = 2**15

_FIELDS = {
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "json_schema": "text.format",
    "logprobs": "top_logprobs",
}


def _tools_in(holders: list[object]) -> list[object]:
    lists = (holder.get("tools") for holder in holders if isinstance(holder, dict))
    return [tool for tools in lists if isinstance(tools, list) for tool in tools]


class ResponsesFormat(RequestBody):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = Field(None, description="Added to the system message.")
    schema_: Object | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError('give schema beside type if, and only if, type is "json_schema"')
        return self

    def as_schema(self) -> Object | None:
        return {"type": "object"} if self.type == "json_object" else self.schema_


class ResponsesText(RequestBody):
    format: ResponsesFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = Field(None, description="No effect.")


class ResponsesReasoning(RequestBody):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    summary: str | None = Field(None, description="No effect: the thought is returned whole.")
    generate_summary: str | None = Field(None, description="The former name of summary.")
    mode: Annotated[None, refused("use effort", "standard")] = None


class ResponsesStreamOptions(RequestBody):
    include_obfuscation: bool | None = None


class ResponsesCacheOptions(RequestBody):
    harmless = frozenset(("mode", "ttl", "comparison_response_id"))

    prewarm: Annotated[None, refused("set max_output_tokens to 1", False)] = None


class ResponsesRequest(ModelRequest, SamplingFields, ThoughtFields, ProgressField):
    chat_fields = ("input", "instructions", "tools")
    takes_pictures = True
    # These concern billing, records, routing and hosted tools at OpenAI.
    harmless = SamplingFields.harmless | {
        *("access_programs", "background_options", "client_metadata", "image", "max_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier"),
        *("storage_routing", "user"),
    }

    input: str | Annotated[List[Item], Field(max_length=INPUT_ITEMS)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="Keep the response in memory. True by default.")
    stream: bool | None = None
    stream_options: ResponsesStreamOptions | None = None
    include: List[str] | None = None
    max_output_tokens: MostTokens | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ResponsesReasoning | None = None
    text: ResponsesText | None = None
    continue_final_message: bool | None = None
    metadata: Object | None = None
    prompt_cache_options: ResponsesCacheOptions | None = None
    truncation: Literal["auto", "disabled"] | None = Field(None, description="Nothing is cut.")
    context_management: List[Object] | None = Field(None, description="Nothing is compacted.")

    background: Annotated[None, refused("set stream to follow a long answer", False)] = None
    conversation: Annotated[None, refused("use previous_response_id")] = None
    prompt: Annotated[None, refused("use instructions and input")] = None
    moderation: Unsupported = None

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 16}]}
    )

    @model_validator(mode="before")
    @classmethod
    def _has_few_tools(cls, given: Object) -> Object:
        """Checking each takes time, and namespaces and items may hold any number."""
        items = given.get("input")
        holders = [given, *(items[:INPUT_ITEMS] if isinstance(items, list) else ())]
        if len(tools := _tools_in(holders)) + len(_tools_in(tools)) > TOOL_COUNT:
            raise ValueError(f"there are over {TOOL_COUNT:,} tools and namespaces; use fewer")
        return given

    def pictures(self) -> Iterable[str]:
        items = cast(list[Object], self.input) if isinstance(self.input, list) else []
        return (url for item in items for url in pictures_in(item))

    @property
    def streams(self) -> bool:
        return bool(self.stream)

    @classmethod
    def field_for(cls, setting: str) -> str | None:
        return _FIELDS.get(setting) or super().field_for(setting)
