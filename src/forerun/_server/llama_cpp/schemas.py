"""The fields of each request. The names and docstrings of these classes appear in /openapi.json."""

from typing import Annotated, NotRequired, Self

from pydantic import AliasChoices, ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict  # before Python 3.12, Pydantic takes no other

from forerun._server import foreign, limits
from forerun._server.fields import (
    List,
    ModelRequest,
    ProgressField,
    SamplingFields,
    Text,
    Use,
    refused,
)
from forerun._server.retrieval import EmbeddingFields, Inputs, RetrievalFields

_Names = Annotated[List[Annotated[str, Field(max_length=100)]], Field(max_length=64)]


@with_config(ConfigDict(strict=True, extra="allow"))
class InfillChunk(TypedDict):
    """Text from elsewhere in the project."""

    text: str
    filename: NotRequired[str | None]


class InfillRequest(ModelRequest, SamplingFields, ProgressField):
    chat_fields = ("input_prefix", "input_suffix", "input_extra", "prompt")
    harmless = foreign.HARMLESS | {"sse_ping_interval"}

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[List[InfillChunk], Field(max_length=4096)] | None = None
    prompt: str | None = Field(None, description="Goes on from input_prefix.")
    n_predict: Annotated[int, Field(ge=-1)] | None = Field(
        None,
        validation_alias=AliasChoices("n_predict", "max_tokens"),
        description="0 only reads the prompt into the cache; -1 is no limit.",
    )
    n_cmpl: Annotated[int, Field(ge=1, le=limits.CHOICES)] | None = Field(
        None, validation_alias=AliasChoices("n_cmpl", "n")
    )
    n_indent: Annotated[int, Field(ge=0)] | None = Field(
        None, description="End at a line that has fewer leading spaces and tabs."
    )
    t_max_predict_ms: float | None = Field(
        None, description="End at the first new line after this time; 0 is off."
    )
    t_max_prompt_ms: float | None = Field(None, description="No effect, as in llama.cpp.")
    samplers: _Names | None = Field(None, description="Those that are not named are off.")
    response_fields: _Names | None = Field(None, description='Paths such as "timings/prompt_n".')
    return_tokens: bool | None = None
    stream: bool | None = None

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"input_prefix": "def add(a, b):\n", "input_suffix": "", "n_predict": 16}]
        }
    )

    @property
    def streams(self) -> bool:
        return bool(self.stream)


@with_config(ConfigDict(strict=True, extra="allow"))
class RerankDocument(TypedDict):
    """Other fields are not read."""

    image: NotRequired[Annotated[None, refused("a reranker reads only text")]]
    text: Text


_Documents = Annotated[List[Text | RerankDocument], Field(max_length=limits.INPUTS)]


class RerankRequest(RetrievalFields):
    chat_fields = ("query", "documents", "texts")  # programs cut documents at any place
    lacking = foreign.LACKING_IN_RETRIEVAL

    query: Text | RerankDocument
    documents: _Documents | None = None
    texts: _Documents | None = Field(
        None, description="In place of documents, for an answer in the form of TEI."
    )
    top_n: Annotated[int, Field(ge=0)] | None = Field(
        None, validation_alias=AliasChoices("top_n", "top_k"), description="0 is all."
    )
    return_documents: bool | None = Field(
        None,
        validation_alias=AliasChoices("return_documents", "return_text"),
        description="By default, true with documents and false with texts.",
    )
    raw_scores: bool | None = Field(None, description="False gives their sigmoids, from 0 to 1.")

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "A pet", "documents": ["A cat", "A car"]}]}
    )

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if (self.documents is None) == (self.texts is None):
            raise ValueError("give either documents or texts")
        return self

    @property
    def use(self) -> Use:
        return "rerank"


class LlamaCppEmbeddingRequest(EmbeddingFields):
    chat_fields = ("input", "content")

    input: Inputs = Field(validation_alias=AliasChoices("input", "content"))

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello"}]})
