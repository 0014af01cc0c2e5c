"""/api/embed and /api/embeddings"""

import time

from forerun._events import Embedded
from forerun._server.fields import Object
from forerun._server.ollama.lines import nanoseconds
from forerun._server.ollama.schemas import LOAD_OPTIONS, OllamaEmbeddingsRequest, OllamaEmbedRequest
from forerun._server.retrieval import PreparedEmbedding, as_numbers
from forerun._server.served import ServedModel


class _Prepared(PreparedEmbedding):
    def __init__(
        self,
        model: ServedModel,
        body: OllamaEmbedRequest | OllamaEmbeddingsRequest,
        label: str,
        truncate: bool,
    ) -> None:
        size, asked = model.runtime.info.embedding_size or 0, body.dimensions or 0
        dimensions = asked if 0 < asked <= size else None
        given = body.model_copy(update={"truncate": truncate, "dimensions": dimensions})
        super().__init__(model, given, body.texts, label)
        if asked and not dimensions:
            self.notes.append(f"dimensions has no effect unless it is from 1 to {size}")
        options = body.options or {}
        if names := [name for name in ("num_ctx", *LOAD_OPTIONS) if options.get(name) is not None]:
            self.notes.append(
                f"the server's flags say how a model is loaded, not {', '.join(names)}"
            )


class PreparedEmbed(_Prepared):
    def __init__(self, model: ServedModel, body: OllamaEmbedRequest, called: float) -> None:
        self._called, self._load_ms = called, 1000 * (time.perf_counter() - called)
        super().__init__(model, body, "input", body.truncate is not False)

    def answer(self, results: list[Embedded]) -> Object:
        """This route promises vectors of length 1, whatever the model."""
        from forerun._models.retrieval.vectors import shortened  # NumPy is slow to import

        retriever, vectors = self.model.runtime.retriever, [each.vector for each in results]
        if vectors and retriever and not retriever.recipe.normalized:
            vectors = [shortened(vector, len(vector), True) for vector in vectors]
        return {
            "model": self.model.name,
            "embeddings": list(map(as_numbers, vectors)),
            "total_duration": nanoseconds(1000 * (time.perf_counter() - self._called)),
            "load_duration": nanoseconds(self._load_ms),
            "prompt_eval_count": self.tokens,
        }


class PreparedEmbeddings(_Prepared):
    def __init__(self, model: ServedModel, body: OllamaEmbeddingsRequest, called: float) -> None:
        super().__init__(model, body, "prompt", bool(body.truncate))

    def answer(self, results: list[Embedded]) -> Object:
        return {"embedding": as_numbers(results[0].vector) if results else []}
