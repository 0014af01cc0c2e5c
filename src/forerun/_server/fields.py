"""What every dialect's request schemas are built from."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from forerun._server import foreign, limits
from forerun._server.errors import ApiError
from forerun._settings.generation import ReasoningEffort, Settings, Speculate
from forerun._settings.structure import without_lone_surrogates

T = TypeVar("T")

Object = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # only the first wrong item gets an error
Use = Literal["completion", "embedding", "rerank"]  # each is the name of a capability
UNLIMITED = -1  # as the most tokens, in llama.cpp and Ollama
NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


class RequestBody(BaseModel):
    """A body, or an object in one. `unknown_fields` decides about fields that it does not declare.

    Pydantic makes an error for every wrong item, so a schema's lists have to be `List`s.
    """

    model_config = ConfigDict(strict=True, extra="allow")
    # Fields of other servers that would change the answer, and that we cannot honour.
    lacking: ClassVar[Mapping[str, foreign.Lacking]] = {}
    harmless: ClassVar[frozenset[str]] = frozenset()  # and those that change nothing

    @classmethod
    def field_for(cls, setting: str) -> str | None:
        """The field that an error about this setting, or about the "prompt", should name."""
        return setting if setting in cls.model_fields else None


class ModelRequest(RequestBody):
    """A whole body."""

    model: str | None = Field(None, description="With one model, any name gets it.")
    # Its fields in which half a character is mended, since clients cut a chat's text anywhere.
    chat_fields: ClassVar[tuple[str, ...]] = ("messages", "tools")
    takes_pictures: ClassVar[bool] = False

    def pictures(self) -> Iterable[str]:
        """The strings that are read as pictures, and so do not count as the body's text."""
        return ()

    @property
    def streams(self) -> bool:
        return False

    @property
    def use(self) -> Use | None:
        """What the model has to be made for. None if any will do."""
        return "completion"

    @property
    def keep_seconds(self) -> float | None:
        """How long the model should stay loaded afterwards, if the request has a say."""
        return None


def refused(remedy: str, *neutral: object) -> BeforeValidator:
    """For a field of type None, which is taken only if it asks for nothing."""

    def check(value: object) -> None:
        if value not in (None, "", [], *neutral):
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
    return None if given == [] else given  # llama.cpp's way to give none


def _mended(text: object) -> object:
    return without_lone_surrogates(text) if isinstance(text, str) else text


Text = Annotated[str, BeforeValidator(_mended)]  # for one of a body's `chat_fields`
_Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
_Lookahead = Annotated[List[int], Field(min_length=3, max_length=3), AfterValidator(_few_guesses)]

Unsupported = Annotated[None, refused("leave it out")]
Stops = Annotated[List[_Stop], Field(max_length=limits.STOP_STRINGS)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
MostTokens = Annotated[int, Field(ge=1)] | Literal[-1]
# The levels beyond "high" mean the most that the template has, as "high" does.
Effort = Annotated[
    ReasoningEffort | Literal["xhigh", "max"],
    AfterValidator(lambda effort: "high" if effort in ("xhigh", "max") else effort),
]


class LoraScale(RequestBody):
    """llama.cpp's way to choose an adapter. /lora-adapters gives the ids."""

    harmless = frozenset(("path", "task_name", "prompt_prefix"))

    id: int
    scale: float = Field(0, description="0, or 1 for one adapter.")


class SamplingFields(RequestBody):
    """The settings that every protocol takes, under their names in Python or in llama.cpp.

    Their ranges are checked later, by `_settings`.
    """

    lacking = foreign.LACKING
    harmless = foreign.HARMLESS

    temperature: float | None = None
    top_k: Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = Field(None, description="Another name for repetition_penalty.")
    repeat_last_n: int | None = Field(None, description="Only -1, for all tokens, or 0 for none.")
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float] | None, BeforeValidator(_first_wrong_bias)] = None
    seed: int | None = None
    stop: _Stop | Stops | None = None
    ignore_eos: bool | None = None
    json_schema: Object | None = None
    regex: str | None = None
    grammar: Annotated[str, AfterValidator(lambda g: g or None)] | None = None  # as in llama.cpp
    speculate: Speculate | None = None
    lookahead: _Lookahead | None = None
    accumulate_tokens: int | None = None
    lora: Annotated[
        str | Annotated[List[LoraScale], Field(max_length=256)] | None,
        AfterValidator(lambda given: given or None),
    ] = Field(None, description="The name of an adapter that the server has loaded.")

    def sampling(self) -> Object:
        """The settings that these fields give."""
        given = declared_settings(self, SamplingFields)
        other = self.repeat_penalty
        if other is not None and given.setdefault("repetition_penalty", other) != other:
            message = "repeat_penalty and repetition_penalty differ; give one of them"
            raise ApiError(message, "repeat_penalty")
        if self.repeat_last_n == 0:
            given |= NO_PENALTIES
        elif (
            self.repeat_last_n not in (None, UNLIMITED)
            and NO_PENALTIES | given != given | NO_PENALTIES
        ):
            message = "repeat_last_n is not supported: a penalty looks at all tokens; give -1"
            raise ApiError(message, "repeat_last_n")
        return given


class ThoughtFields(RequestBody):
    """Forerun's own settings for a chat, in a protocol that has no place for them."""

    chat_template_kwargs: Object | None = None
    max_reasoning_tokens: int | None = None


class ProgressField(RequestBody):
    return_progress: bool | None = Field(None, description="Stream the progress of prefill.")


def declared_settings(body: RequestBody, part: type[RequestBody]) -> Object:
    """Those fields of `part`, the body's class or a base of it, that are named as settings."""
    names = part.model_fields.keys() & Settings.__annotations__.keys()
    return {name: value for name in names if (value := getattr(body, name)) is not None}
