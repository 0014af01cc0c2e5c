"""/v1/chat/completions"""

from collections.abc import Mapping
from typing import Any

from forerun._api.model import Model
from forerun._results import Chunk, Logprob, Result
from forerun._server.errors import Refusal
from forerun._server.orders import Order, finite, settings_of, token_name
from forerun._server.shapes import ChatRequest, Object


class ChatOrder(Order):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: Model, body: ChatRequest, defaults: Mapping[str, Any], called: float
    ) -> None:
        super().__init__(model, body, 1)
        settings = settings_of(body, defaults)
        if bounds := [bound for bound in (body.max_tokens, body.max_completion_tokens) if bound]:
            settings["max_tokens"] = min(bounds)
        if body.logprobs:
            settings["logprobs"] = body.top_logprobs or 0
        elif body.top_logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        if body.response_format and body.response_format.description:
            messages = self.tokenizer._with_instruction(messages, body.response_format.description)
        self.samples = model._samples([messages], self.n, settings, called)
        self._begun: set[int] = set()

    def choice(self, index: int, result: Result | None) -> Object:
        assert result
        message: Object = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": result.tool_calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": result.finish_reason,
        }

    def delta(self, index: int, chunk: Chunk) -> Object:
        delta: Object = {}
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = chunk.tool_calls
        return {
            "index": index,
            "delta": delta,
            "logprobs": self._logprobs(chunk.logprobs),
            "finish_reason": chunk.finish_reason,
        }

    def _logprobs(self, entries: list[Logprob] | None) -> Object | None:
        if entries is None:
            return None
        content = [
            self._token(entry.token, entry.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Object:
        spelling = self.tokenizer._bytes(token)
        added = b"" if self.tokenizer._is_end(token) else spelling
        return {"token": token_name(spelling), "logprob": finite(logprob), "bytes": list(added)}
