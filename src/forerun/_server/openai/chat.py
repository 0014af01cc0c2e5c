"""/v1/chat/completions"""

import functools

from forerun._results import Chunk, Logprob, Result
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.logprobs import finite
from forerun._server.openai.generation import PreparedChoices, settings_of
from forerun._server.openai.schemas import ChatRequest, for_template
from forerun._server.served import ServedModel
from forerun._text.chat import with_instruction


class PreparedChat(PreparedChoices):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatRequest, called: float) -> None:
        super().__init__(model, body, 1)
        given, messages = settings_of(body), for_template(body.messages)
        settings = model.settings(given, messages)
        if body.logprobs:
            settings["logprobs"] = body.top_logprobs or 0
        elif body.top_logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = model.prompt(messages)
        if body.response_format and (description := body.response_format.description):
            chat = with_instruction(chat, description, model.runtime.room)
        self.generate([chat], settings, given.get("max_tokens"), called)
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
        content = [functools.partial(self._entry, entry) for entry in entries]  # see `to_json`
        return {"content": content, "refusal": None}

    def _entry(self, entry: Logprob) -> Object:
        top = [self._token(*pair) for pair in entry.top]
        return self._token(entry.token, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Object:
        added = list(self.added_bytes(token))
        return {"token": self.token_name(token), "logprob": finite(logprob), "bytes": added}
