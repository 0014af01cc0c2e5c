"""POST /v1/responses"""

import json
import time

from forerun._api.handle import Update
from forerun._events import End, Event
from forerun._results import Stats
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.logprobs import held_tokens
from forerun._server.progress import ProgressReports
from forerun._server.protocol import PreparedRequest
from forerun._server.responses.chat import Chat
from forerun._server.responses.logprobs import TextLogprobs
from forerun._server.responses.output import Output
from forerun._server.responses.schemas import ResponsesRequest
from forerun._server.responses.store import Store, Stored
from forerun._server.responses.stream import Stream
from forerun._server.served import ServedModel
from forerun._server.wire import to_json
from forerun._settings.structure import without_lone_surrogates


class PreparedResponse(PreparedRequest):
    def __init__(
        self,
        store: Store,
        stream: Stream,
        model: ServedModel,
        body: ResponsesRequest,
        called: float,
    ) -> None:
        super().__init__(model)
        chat, included = Chat(model, body, store), body.include or ()
        self.notes += chat.notes
        settings = model.settings(chat.given, chat.messages)
        settings.pop("logprobs", None)
        if body.top_logprobs or "message.output_text.logprobs" in included:
            self._ask_for_logprobs(settings, body.top_logprobs or 0)
        prompt = model.prompt(chat.messages)
        self.generation = model.runtime.generation([prompt], settings, called=called)
        stream.model = model.name
        self._store, self._stream, self._progress = store, stream, ProgressReports(body)
        self._inputs = None if body.store is False else chat.inputs
        # As text, which takes a small part of the memory while the request waits.
        echo = json.dumps(_echo(body, chat, settings), ensure_ascii=False)
        self._echo = without_lone_surrogates(echo)
        packs_thoughts = "reasoning.encrypted_content" in included
        self._output = Output(chat.tools.callees, TextLogprobs(model.runtime), packs_thoughts)

    def whole(self, outputs: list[list[Event]]) -> Object:
        for _ in self._output.read(outputs[0]):
            pass
        return self._finished()

    def opening_frames(self) -> list[str]:
        stream, response = self._stream, self._response("in_progress")
        opening = stream.opening(response)
        return [opening + stream.event("response.in_progress", {"response": response})]

    def frames(self, update: Update) -> str:
        progress = self._progress.of(update)
        frames = [self._stream.in_progress(**progress)] if progress else []
        for kind, fields in self._output.read(update.events):
            frames.append(self._stream.event(f"response.{kind}", fields))
        return "".join(frames)

    def closing_frames(self) -> str:
        response = self._finished()
        return self._stream.event(f"response.{response['status']}", {"response": response})

    def error_frames(self, error: ApiError) -> str:
        return self._stream.failure(error, output=self._output.items())

    def _ask_for_logprobs(self, settings: Object, top: int) -> None:
        """Even a stream holds them all, for its last event."""
        settings["logprobs"] = top
        if most := held_tokens(self.model, settings):
            settings["max_tokens"] = most
            limit = f"a response holds at most {limits.LOGPROBS:,} logprobs"
            self.notes.append(f"{limit}, so it ends by {most:,} tokens")

    def _response(self, status: str) -> Object:
        # A schema's bound may have been too large for a float.
        echo: Object = json.loads(self._echo, parse_constant=lambda infinity: None)
        return self._stream.response(status) | echo

    def _finished(self) -> Object:
        """Stores the response, before the client can hear of its end and go on from it."""
        end, items = self._output.end, self._output.items()
        assert isinstance(end, End)
        is_cut = end.finish_reason == "length"
        response = self._response("incomplete" if is_cut else "completed") | {
            "output": items,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": _usage(end.stats),
            "timings": end.stats.to_dict(),
            "seed": end.seed,
        }
        if self._inputs is not None:
            outputs = {item["id"]: to_json(_without_logprobs(item)) for item in items}
            stored = Stored(to_json(response), self._inputs, outputs)
            response["store"] = self._store.add(self._stream.id, stored)
        return response


def _echo(body: ResponsesRequest, chat: Chat, settings: Object) -> Object:
    """The fields of a request that its response repeats, as far as they take effect."""
    format = body.text.format if body.text else None
    shown: Object = {"type": format.type if format else "text"}
    if format and format.schema_ is not None:
        shown |= {"name": format.name or "", "schema": format.schema_, "strict": True}
        shown["description"] = format.description
    return {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": chat.tools.offered,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": settings.get("parallel_tool_calls", True),
        "temperature": settings.get("temperature"),
        "top_p": settings.get("top_p"),
        "top_logprobs": settings.get("logprobs"),
        "max_output_tokens": settings.get("max_tokens"),
        "reasoning": {"effort": settings.get("reasoning_effort"), "summary": None},
        "text": {"format": shown},
        "truncation": "disabled",
        "background": False,
        "store": body.store is not False,
        "metadata": body.metadata or {},
    }


def _usage(stats: Stats) -> Object:
    return {
        "input_tokens": stats.prompt_tokens,
        # Writing to the cache is not a kind of token here: it costs nothing more.
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
    }


def _without_logprobs(item: Object) -> Object:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
