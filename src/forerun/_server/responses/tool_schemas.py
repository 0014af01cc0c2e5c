"""The tools that a request may offer."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    model_validator,
)

from forerun._server.fields import List, Object, RequestBody


class _CallableTool(RequestBody):
    harmless = frozenset(("async",))

    name: str
    description: str | None = None
    defer_loading: bool | None = Field(None, description="The tool is shown from the start.")
    allowed_callers: List[str] | None = Field(None, description="Only the model makes calls.")
    _order: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, dict) and "name" not in given and "function" in given:
            raise ValueError('put name and parameters beside type, and not within "function"')
        tool = validate(given)
        tool._order = [key for key in given if key in cls.model_fields]
        return tool

    def as_given(self) -> Object:
        """The declared fields in the client's order, which shows in the prompt."""
        fields = {key: getattr(self, key) for key in self._order}
        return {
            key: value.model_dump() if isinstance(value, RequestBody) else value
            for key, value in fields.items()
            if value is not None
        }


class ResponsesFunction(_CallableTool):
    type: Literal["function"]
    parameters: Object | None = None
    strict: bool | None = None
    output_schema: Object | None = Field(None, description="Not shown to the model.")


class ResponsesFreeText(RequestBody):
    type: Literal["text"]


class ResponsesGrammar(RequestBody):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class ResponsesCustomTool(_CallableTool):
    """The model sees a function with the one argument `input`."""

    type: Literal["custom"]
    format: Annotated[ResponsesFreeText | ResponsesGrammar, Discriminator("type")] | None = None


def _tag(tool: object) -> str:
    """In capitals, since an error's location must not take a tag for a field."""
    match tool:
        case {"type": "function" | "custom" | "namespace" as kind}:
            return str(kind).upper()
    return "HOSTED"


_Function = Annotated[ResponsesFunction, Tag("FUNCTION")]
_Custom = Annotated[ResponsesCustomTool, Tag("CUSTOM")]
_Member = Annotated[
    _Function | _Custom,
    Discriminator(
        _tag,
        custom_error_type="tool",
        custom_error_message="A namespace holds only function and custom tools",
    ),
]


class ResponsesNamespace(RequestBody):
    """The model sees each of its tools as NAMESPACE__TOOL."""

    type: Literal["namespace"]
    name: str = Field(max_length=128)  # each of its tools gets a copy
    description: str | None = None
    tools: List[_Member]

    def as_given(self) -> Object:
        head = {"type": self.type, "name": self.name, "description": self.description or ""}
        return head | {"tools": [tool.as_given() for tool in self.tools]}


class ResponsesHostedTool(RequestBody):
    """A tool of any other type, such as web_search. The model is not told of it."""

    model_config = ConfigDict(extra="ignore")

    type: str

    def as_given(self) -> Object:
        return {"type": self.type}


_Tool = Annotated[
    _Function
    | _Custom
    | Annotated[ResponsesNamespace, Tag("NAMESPACE")]
    | Annotated[ResponsesHostedTool, Tag("HOSTED")],
    Discriminator(_tag),
]
Tools = List[_Tool]
