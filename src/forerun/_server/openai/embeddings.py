"""/v1/embeddings"""

import base64

from forerun._events import Embedded
from forerun._server.fields import Object
from forerun._server.openai.schemas import EmbeddingRequest
from forerun._server.retrieval import PreparedEmbedding, as_numbers
from forerun._server.served import ServedModel


class PreparedVectors(PreparedEmbedding):
    def __init__(self, model: ServedModel, body: EmbeddingRequest, called: float) -> None:
        super().__init__(model, body, body.input, "input")
        self._in_base64 = body.encoding_format == "base64"

    def answer(self, results: list[Embedded]) -> Object:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(result)}
            for index, result in enumerate(results)
        ]
        return {"object": "list", "data": data, "model": self.model.name, "usage": self.usage}

    def _written(self, result: Embedded) -> object:
        if self._in_base64:
            return base64.b64encode(result.vector.astype("<f4").tobytes()).decode()
        return as_numbers(result.vector)
