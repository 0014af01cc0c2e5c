"""What the routes that embed or rerank share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, ClassVar, Generic, TypeVar, cast

from pydantic import Discriminator, Field, Tag

from forerun._api.handle import RequestHandle, Update
from forerun._events import Embedded, Event, Ranked
from forerun._server import foreign, limits
from forerun._server.fields import List, ModelRequest, Object, Text, Use
from forerun._server.protocol import PreparedRequest
from forerun._server.served import ServedModel

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Result = TypeVar("Result", Embedded, Ranked)

Texts = Annotated[List[Text], Field(max_length=limits.INPUTS)]
_Ids = Annotated[List[int], Field(min_length=1)]


def _form_of(given: object) -> str:
    """By the first item, so that an error is about the form that was meant."""
    match given:
        case [int(), *_]:
            return "Ids"
        case [list(), *_]:
            return "ListOfIds"
    return "Texts" if isinstance(given, list) else "Text"


Inputs = Annotated[
    Annotated[Text, Tag("Text")]
    | Annotated[Texts, Field(min_length=1), Tag("Texts")]
    | Annotated[_Ids, Tag("Ids")]
    | Annotated[List[_Ids], Field(min_length=1, max_length=limits.INPUTS), Tag("ListOfIds")],
    Discriminator(_form_of),
]


class RetrievalFields(ModelRequest):
    truncate: bool | None = Field(None, description="Cut a text that is too long.")


class EmbeddingFields(RetrievalFields):
    chat_fields: ClassVar[tuple[str, ...]] = ("input",)  # programs cut documents at any place
    lacking = foreign.LACKING_IN_RETRIEVAL

    dimensions: int | None = Field(None, description="Keep only the first so many.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, for each text.")

    @property
    def use(self) -> Use:
        return "embedding"

    @classmethod
    def field_for(cls, setting: str) -> str | None:
        return "input" if setting == "prompt" else super().field_for(setting)


class PreparedRetrieval(PreparedRequest, Generic[Result]):
    """However many texts it has, it takes one place in the queue: requests take turns in a pass."""

    def __init__(self, model: ServedModel, handle: RequestHandle, label: str) -> None:
        super().__init__(model)
        self.generation, self._label = handle, label
        self.tokens = 0  # once it is answered

    @abstractmethod
    def answer(self, results: list[Result]) -> object:
        """The JSON body."""

    @property
    def usage(self) -> Object:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}

    def whole(self, outputs: list[list[Event]]) -> object:
        results = [cast(Result, events[-1]) for events in outputs]
        self.tokens = sum(result.tokens for result in results)
        if cut := [index for index, result in enumerate(results) if result.truncated]:
            others = f" and {len(cut) - 1} more" * (len(cut) > 1)
            length = results[cut[0]].tokens
            self.notes.append(f"truncate cut {self._label}[{cut[0]}]{others} to {length} tokens")
        return self.answer(results)

    def frames(self, update: Update) -> str:
        raise NotImplementedError("these routes never stream")


class PreparedEmbedding(PreparedRetrieval[Embedded]):
    def __init__(self, model: ServedModel, body: EmbeddingFields, texts: object, label: str):
        handle = model.runtime.embedding(
            texts,
            dimensions=body.dimensions,
            prompt_name=body.prompt_name,
            truncate=bool(body.truncate),
            label=label,
        )
        super().__init__(model, handle, label)


def as_numbers(vector: "NDArray[np.float32]") -> Callable[[], object]:
    """See `to_json`. Other threads get a turn whenever that calls a function written in Python."""
    return lambda: vector.tolist()
