"""The fields of each request. The ranges of settings are checked later, by `_settings`.

The names and docstrings of these classes appear in /openapi.json. Clients in Go send an empty
string or a null for each field that they leave out.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NotRequired, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._formats.pictures import MOST_PICTURES
from forerun._server import foreign
from forerun._server.fields import (
    Effort,
    List,
    ModelRequest,
    Object,
    ProgressField,
    SamplingFields,
    Text,
    ThoughtFields,
    TopLogprobs,
    Use,
)
from forerun._server.retrieval import EmbeddingFields, Texts
from forerun._settings.durations import parse_duration
from forerun._settings.sizes import TOOL_COUNT

# Ollama loads a model again when one of these changes.
LOAD_OPTIONS = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv", "use_mmap"),
    *("use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "runner"),
    *("num_gqa", "rope_frequency_base", "rope_frequency_scale"),
)


_Images = (
    Annotated[List[str], Field(max_length=MOST_PICTURES, description="Files, in Base64.")] | None
)
_Role = Annotated[
    Literal["system", "developer", "user", "assistant", "thinking", "tool"],
    BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
]
_Duration = Annotated[float | str, AfterValidator(parse_duration)]


@with_config(ConfigDict(strict=True, extra="allow"))
class OllamaFunction(TypedDict):
    name: str
    arguments: NotRequired[Object | str | None]


@with_config(ConfigDict(strict=True, extra="allow"))
class OllamaToolCall(TypedDict):
    id: NotRequired[str | None]
    function: OllamaFunction


@with_config(ConfigDict(strict=True, extra="allow"))
class OllamaMessage(TypedDict):
    """Other fields go to the chat template as they are."""

    role: _Role
    content: NotRequired[str | None]
    thinking: NotRequired[str | None]
    images: NotRequired[_Images]
    tool_calls: NotRequired[List[OllamaToolCall] | None]
    tool_name: NotRequired[str | None]
    tool_call_id: NotRequired[str | None]


class OllamaOptions(SamplingFields, ThoughtFields):
    """Ollama's options, and Forerun's own settings."""

    harmless = foreign.HARMLESS | set(LOAD_OPTIONS)

    num_predict: int | None = Field(None, description="Below 1, there is no limit.")
    max_tokens: int | None = Field(None, description="Another name for num_predict.")
    num_ctx: int | None = Field(None, description="No effect: the server's flags set the context.")
    reasoning_effort: Effort | None = None

    @model_validator(mode="before")
    @classmethod
    def _whole_numbers_as_integers(cls, given: object) -> object:
        """Ollama takes 4096.0 for 4096, and forms with sliders send that."""
        if not isinstance(given, dict):
            return given
        floats = ((name, value) for name, value in given.items() if type(value) is float)
        return given | {name: int(value) for name, value in floats if value.is_integer()}


class LoadingRequest(ModelRequest):
    keep_alive: _Duration | None = Field(None, description='Seconds, or a time such as "10m".')

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads its model."""
        raise NotImplementedError

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class AnswerRequest(LoadingRequest, OllamaOptions, ProgressField):
    """Options count beside `options` too, where some clients put them."""

    lacking = foreign.LACKING | {
        "_debug_render_only": foreign.Lacking((False,), "/tokenize gives the prompt"),
        **dict.fromkeys(("width", "height", "steps"), foreign.Lacking((0,))),
    }

    takes_pictures = True

    options: OllamaOptions | None = None
    system: Text | None = None
    stream: bool | None = Field(None, description="True by default.")
    format: Literal["", "json"] | Object | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    truncate: bool | None = Field(None, description="No effect: a prompt is never cut.")
    shift: bool | None = Field(None, description="No effect: an answer ends with the context.")

    @property
    def streams(self) -> bool:
        return self.stream is not False and not self.is_empty

    @property
    def use(self) -> Use | None:
        return None if self.is_empty else "completion"


class OllamaChatRequest(AnswerRequest):
    chat_fields = ("messages", "tools", "system")

    messages: List[OllamaMessage] | None = None
    tools: Annotated[List[Object], Field(max_length=TOOL_COUNT)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = Field(
        None, description="By default, true if the last message is an assistant's, without calls."
    )

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"messages": [{"role": "user", "content": "Hello"}], "options": {"num_predict": 16}}
            ]
        }
    )

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def pictures(self) -> Iterable[str]:
        return (text for message in self.messages or () for text in message.get("images") or ())


class OllamaGenerateRequest(AnswerRequest):
    chat_fields = ("prompt", "suffix", "system")

    prompt: Text | None = None
    suffix: Text | None = None
    raw: bool | None = None
    context: List[int] | None = Field(None, description="As an earlier answer gave it.")
    images: _Images = None

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Hello", "options": {"num_predict": 16}}]}
    )

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def pictures(self) -> Iterable[str]:
        return self.images or ()

    @model_validator(mode="after")
    def _raw_is_all_of_the_prompt(self) -> Self:
        if self.raw and (self.system or self.context):
            raise ValueError("raw cannot be used with system or context; put them in the prompt")
        if self.images and (self.raw or self.suffix):
            raise ValueError("pictures need the chat template; leave out raw and suffix")
        return self


class _EmbeddingRequest(LoadingRequest, EmbeddingFields):
    options: Object | None = Field(None, description="No effect on a vector.")

    @property
    def texts(self) -> list[str]:
        raise NotImplementedError

    @property
    def is_empty(self) -> bool:
        return not self.texts


class OllamaEmbedRequest(_EmbeddingRequest):
    input: Text | Texts | None = None
    truncate: bool | None = Field(None, description="True by default.")

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["Hello", "Goodbye"]}]})

    @property
    def texts(self) -> list[str]:
        return (
            [self.input] if self.input and isinstance(self.input, str) else list(self.input or ())
        )


class OllamaEmbeddingsRequest(_EmbeddingRequest):
    chat_fields = ("prompt",)

    prompt: Text | None = None

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []


class OllamaModelRequest(ModelRequest):
    """A request about a model."""

    harmless = frozenset(
        (
            *("system", "template", "options", "think", "verbose", "runner", "all_manifests"),
            *("stream", "insecure", "username", "password"),
        )
    )

    name: str | None = Field(None, description="The earlier name of model.")

    @model_validator(mode="after")
    def _goes_by_either_name(self) -> Self:
        self.model = self.model or self.name
        return self
