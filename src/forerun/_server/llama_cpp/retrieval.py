"""/v1/rerank and /embedding"""

from decimal import Decimal

from forerun._events import Embedded, Ranked
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.llama_cpp.schemas import (
    LlamaCppEmbeddingRequest,
    RerankDocument,
    RerankRequest,
)
from forerun._server.notes import Notes
from forerun._server.retrieval import PreparedEmbedding, PreparedRetrieval, as_numbers
from forerun._server.served import ServedModel


class PreparedRanking(PreparedRetrieval[Ranked]):
    def __init__(self, model: ServedModel, body: RerankRequest, called: float) -> None:
        self._as_tei = body.texts is not None
        label, notes = "texts" if self._as_tei else "documents", Notes()
        documents = list(map(_as_object, body.documents or body.texts or ()))
        for each in (query := _as_object(body.query), *documents):
            notes.add_unknown(each, {"text"}, "a document or query", "is not read")
        texts = [document["text"] for document in documents]
        length = min(len(query["text"]), model.runtime.room.tokens)
        if length * len(texts) > limits.REPEATED_QUERY:  # each pair holds a copy
            most = limits.REPEATED_QUERY // length
            raise ApiError(f"a query this long allows {most} {label}; split the request", label)
        handle = model.runtime.reranking(
            query["text"], texts, truncate=bool(body.truncate), label=label
        )
        super().__init__(model, handle, label)
        self.notes += notes
        returns = not self._as_tei if body.return_documents is None else body.return_documents
        self._texts = texts if returns else None
        self._top, self._is_raw = body.top_n or None, body.raw_scores is not False

    def answer(self, results: list[Ranked]) -> object:
        best = sorted(range(len(results)), key=lambda index: -results[index].score)[: self._top]
        ranks = [self._rank(index, results[index].score) for index in best]
        if self._as_tei:
            return ranks
        return {"model": self.model.name, "object": "list", "usage": self.usage, "results": ranks}

    def _rank(self, index: int, score: float) -> Object:
        score = score if self._is_raw else _sigmoid(score)
        rank: Object = {"index": index, "score" if self._as_tei else "relevance_score": score}
        if not self._texts:
            return rank
        document = {"text": self._texts[index]}
        return rank | (document if self._as_tei else {"document": document})


class PreparedRows(PreparedEmbedding):
    def __init__(self, model: ServedModel, body: LlamaCppEmbeddingRequest, called: float) -> None:
        super().__init__(model, body, body.input, "input")

    def answer(self, results: list[Embedded]) -> list[Object]:
        """A vector is the one row of a matrix, which without pooling has one for each token."""
        vectors = (as_numbers(result.vector) for result in results)
        return [{"index": index, "embedding": [row]} for index, row in enumerate(vectors)]


def _as_object(given: str | RerankDocument) -> RerankDocument:
    return {"text": given} if isinstance(given, str) else given


def _sigmoid(score: float) -> float:
    """In decimals, whose result is the same on every machine."""
    return float(1 / (1 + Decimal(min(-score, 1000)).exp()))
