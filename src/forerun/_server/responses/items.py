"""The items of a request's input.

There may be very many, so they are dicts. Each keeps only the fields that are declared here.
"""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Discriminator, Tag, with_config
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server.fields import List
from forerun._server.responses.tool_schemas import Tools

_CONFIG = ConfigDict(strict=True, extra="ignore")
_NOT_TEXT = {
    "input_image": "pictures",
    "input_audio": "audio",
    "input_file": "files",
    "input_video": "video",
}


def _as_text(part: object) -> object:
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "output_text", "text": text}
        case {"type": str(kind)} if kind in _NOT_TEXT:
            raise ValueError(f"the server cannot read {_NOT_TEXT[kind]}; send only text")
    return part


@with_config(_CONFIG)
class ResponsesPart(TypedDict):
    """A part of the form {"type": "refusal", "refusal": ...} counts as its text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Parts = List[Annotated[ResponsesPart, BeforeValidator(_as_text)]]


@with_config(_CONFIG)
class _Item(TypedDict):
    id: NotRequired[str | None]


class ResponsesMessage(_Item):
    type: NotRequired[Literal["message"]]
    role: Literal["developer", "system", "user", "assistant"]
    content: str | Parts


class ResponsesThought(_Item):
    type: Literal["reasoning"]
    content: NotRequired[Parts | None]
    encrypted_content: NotRequired[str | None]
    summary: NotRequired[Parts | None]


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


# A tag must not be the name of a field, since both appear in an error's location.
_TAGS = {
    "message": "Message",
    "reasoning": "Thought",
    "function_call": "FunctionCall",
    "custom_tool_call": "CustomCall",
    "function_call_output": "Result",
    "custom_tool_call_output": "Result",
    "additional_tools": "MoreTools",
    "tool_search_output": "MoreTools",
    "item_reference": "Reference",
}


def type_of(item: object) -> str:
    match item:
        case {"type": str(kind)}:
            return kind
        case {"id": _, **others} if others.keys() <= {"type"}:
            return "item_reference"
    return "message"


Item = Annotated[
    Annotated[ResponsesMessage, Tag("Message")]
    | Annotated[ResponsesThought, Tag("Thought")]
    | Annotated[ResponsesFunctionCall, Tag("FunctionCall")]
    | Annotated[ResponsesCustomCall, Tag("CustomCall")]
    | Annotated[ResponsesResult, Tag("Result")]
    | Annotated[ResponsesMoreTools, Tag("MoreTools")]
    | Annotated[ResponsesReference, Tag("Reference")]
    | Annotated[ResponsesOtherItem, Tag("Other")],
    Discriminator(lambda item: _TAGS.get(type_of(item), "Other")),
]
