"""The items of a request's input.

There may be very many, so they are dicts. `declared` takes off the fields that they lack here.
"""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Discriminator, Tag, with_config
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server.fields import List, Object, refused
from forerun._server.notes import Notes
from forerun._server.responses.tool_schemas import Tools

_CONFIG = ConfigDict(strict=True, extra="allow")
_NOT_TEXT = {
    "input_audio": "audio",
    "input_file": "files",
    "input_video": "video",
}


def _as_text(part: object) -> object:
    match part:
        case {"type": "refusal", "refusal": text, **others}:
            return others | {"type": "output_text", "text": text}
        case {"type": str(kind)} if kind in _NOT_TEXT:
            raise ValueError(f"the server cannot read {_NOT_TEXT[kind]}; send text or pictures")
    return part


@with_config(_CONFIG)
class ResponsesPart(TypedDict):
    """A part of the form {"type": "refusal", "refusal": ...} counts as its text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


@with_config(_CONFIG)
class ResponsesPicture(TypedDict):
    """Only a data URL, such as "data:image/png;base64,...". The detail has no effect."""

    type: Literal["input_image"]
    file_id: NotRequired[Annotated[None, refused("give the picture as a data URL in image_url")]]
    image_url: str
    detail: NotRequired[str | None]


def is_picture(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


_Text = Annotated[ResponsesPart, BeforeValidator(_as_text)]
Texts = List[_Text]
Parts = List[
    Annotated[
        Annotated[_Text, Tag("ResponsesPart")]
        | Annotated[ResponsesPicture, Tag("ResponsesPicture")],
        Discriminator(lambda part: "ResponsesPicture" if is_picture(part) else "ResponsesPart"),
    ]
]


@with_config(_CONFIG)
class _Item(TypedDict):
    id: NotRequired[str | None]


class ResponsesMessage(_Item):
    type: NotRequired[Literal["message"]]
    role: Literal["developer", "system", "user", "assistant"]
    content: str | Parts


class ResponsesThought(_Item):
    type: Literal["reasoning"]
    content: NotRequired[Texts | None]
    encrypted_content: NotRequired[str | None]
    summary: NotRequired[Texts | None]


class _Call(_Item):
    call_id: str
    name: str
    namespace: NotRequired[str | None]


class ResponsesFunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class ResponsesCustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class ResponsesResult(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: NotRequired[str | None]
    name: NotRequired[str | None]
    namespace: NotRequired[str | None]
    output: str | Parts


class ResponsesMoreTools(_Item):
    """Its tools are added to the request's."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Annotated[Tools, AfterValidator(lambda tools: [tool.as_given() for tool in tools])]


@with_config(_CONFIG)
class ResponsesReference(TypedDict):
    """An output item of a stored response."""

    type: NotRequired[Literal["item_reference"] | None]
    id: str


@with_config(_CONFIG)
class ResponsesOtherItem(TypedDict):
    """The calls and results of hosted tools are left out, and any other type is refused."""

    type: str


_SCHEMAS: dict[str, type] = {
    "message": ResponsesMessage,
    "reasoning": ResponsesThought,
    "function_call": ResponsesFunctionCall,
    "custom_tool_call": ResponsesCustomCall,
    "function_call_output": ResponsesResult,
    "custom_tool_call_output": ResponsesResult,
    "additional_tools": ResponsesMoreTools,
    "tool_search_output": ResponsesMoreTools,
    "item_reference": ResponsesReference,
}
# Labels that OpenAI's servers and packages put on items and parts. They hold no text of the chat.
_LABELS = {
    *("status", "phase", "caller", "async", "async_", "created_by", "execution", "role", "call_id"),
    *("annotations", "logprobs", "parsed", "parsed_arguments", "prompt_cache_breakpoint"),
}
_KNOWN = {
    s: {*s.__annotations__, *_LABELS} for s in (ResponsesPart, ResponsesPicture, *_SCHEMAS.values())
}


def type_of(item: object) -> str:
    match item:
        case {"type": str(kind)}:
            return kind
        case {"id": _, **others} if others.keys() <= {"type"}:
            return "item_reference"
    return "message"


def declared(item: Object, notes: Notes) -> Object:
    """An item of a type that the model reads, with its type. Its unknown fields get notes."""

    def kept(given: Object, schema: type, owner: str) -> Object:
        notes.add_unknown(given, _KNOWN[schema], owner)
        return {name: value for name, value in given.items() if name in schema.__annotations__}

    kind = type_of(item)
    item = kept(item, _SCHEMAS[kind], f"a {kind} item")
    for name in ("content", "summary", "output"):
        if isinstance(parts := item.get(name), list):
            item[name] = [
                kept(part, ResponsesPicture, "a picture")
                if is_picture(part)
                else kept(part, ResponsesPart, "a text part")
                for part in parts
            ]
    return item | {"type": kind}


def pictures_in(item: Object) -> list[str]:
    """Their URLs."""
    schema = _SCHEMAS.get(type_of(item))
    parts = item.get("content" if schema is ResponsesMessage else "output")
    if schema not in (ResponsesMessage, ResponsesResult) or not isinstance(parts, list):
        return []
    return [part["image_url"] for part in parts if is_picture(part)]


Item = Annotated[
    Annotated[ResponsesMessage, Tag("ResponsesMessage")]
    | Annotated[ResponsesThought, Tag("ResponsesThought")]
    | Annotated[ResponsesFunctionCall, Tag("ResponsesFunctionCall")]
    | Annotated[ResponsesCustomCall, Tag("ResponsesCustomCall")]
    | Annotated[ResponsesResult, Tag("ResponsesResult")]
    | Annotated[ResponsesMoreTools, Tag("ResponsesMoreTools")]
    | Annotated[ResponsesReference, Tag("ResponsesReference")]
    | Annotated[ResponsesOtherItem, Tag("ResponsesOtherItem")],
    Discriminator(lambda item: _SCHEMAS.get(type_of(item), ResponsesOtherItem).__name__),
]
