"""/v1/messages and /v1/messages/count_tokens"""

import secrets

from forerun._api.handle import Update
from forerun._events import End, EndCause, Event, PrefillProgress
from forerun._server.anthropic.blocks import BlockWriter
from forerun._server.anthropic.errors import error_body, length_in_anthropics_words
from forerun._server.anthropic.schemas import CountTokensRequest, MessagesRequest
from forerun._server.anthropic.settings import asked_by
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.progress import ProgressReports
from forerun._server.protocol import Framing, PreparedRequest
from forerun._server.served import ServedModel
from forerun._server.warming import without_answer
from forerun._server.wire import server_sent_event, to_json

_STOP_REASONS: dict[EndCause, str] = {
    "end_token": "end_turn",
    "grammar_complete": "end_turn",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "max_tokens": "max_tokens",
    "context_full": "model_context_window_exceeded",
}
_PING = {"type": "ping"}


def _event(data: Object) -> str:
    return server_sent_event(to_json(data), data["type"])


FRAMING = Framing(
    media_type="text/event-stream",
    keep_alive=lambda: _event(_PING),
    error=lambda error: _event(error_body(error)),
)


def count_tokens(
    model: ServedModel, body: CountTokensRequest, called: float
) -> tuple[int, list[str]]:
    """With the request's notes."""
    messages, given, notes = asked_by(body, model)
    with length_in_anthropics_words():
        return len(model.chat_ids(messages, given)), notes


class PreparedMessage(PreparedRequest):
    def __init__(self, model: ServedModel, body: MessagesRequest, called: float) -> None:
        super().__init__(model)
        messages, given, self.notes = asked_by(body, model)
        if "tool_calls" in messages[-1]:
            raise ApiError("the last message has tool_use blocks; add a tool_result for each")
        self._only_warms = body.max_tokens == 0
        given["max_tokens"] = body.max_tokens or 1
        with length_in_anthropics_words():
            self.generation = model.chat(messages, given, called)
        is_hidden = bool(body.thinking and body.thinking.display == "omitted")
        self._writer, self._progress = BlockWriter(hides_thoughts=is_hidden), ProgressReports(body)
        self._has_begun = False

    def whole(self, outputs: list[list[Event]]) -> Object:
        events = self._shown(outputs[0])
        end = events[-1]
        assert isinstance(end, End)
        self._writer.push(events)
        return self._message(self._writer.blocks) | self._stop(end) | self._totals(end)

    def frames(self, update: Update) -> str:
        events, frames = self._shown(update.events), list[Object]()
        if not self._has_begun:  # only now is it known how much was cached
            self._has_begun, first = True, update.events[0]
            usage = self._usage(first.done if isinstance(first, PrefillProgress) else 0, 0)
            message = self._message([]) | {"usage": usage}
            frames += [{"type": "message_start", "message": message}, _PING]
        if progress := self._progress.of(update):
            frames.append(_PING | progress)
        frames += self._writer.push(events)
        if events and isinstance(end := events[-1], End):
            frames.append({"type": "message_delta", "delta": self._stop(end), **self._totals(end)})
            frames.append({"type": "message_stop"})
        return "".join(map(_event, frames))

    def _shown(self, events: list[Event]) -> list[Event]:
        return without_answer(events) if self._only_warms else events

    def _message(self, blocks: list[Object]) -> Object:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _stop(self, end: End) -> Object:
        sequence = end.stop_string if end.cause == "stop_string" else None
        return {"stop_reason": _STOP_REASONS[end.cause], "stop_sequence": sequence}

    def _totals(self, end: End) -> Object:
        stats = end.stats
        usage = self._usage(stats.cached_tokens, stats.generated_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": stats.reasoning_tokens}
        return {"usage": usage, "timings": stats.to_dict(), "seed": end.seed}

    def _usage(self, cached: int, generated: int) -> Object:
        """Clients add the three kinds of input to get the prompt's length."""
        return {
            "input_tokens": len(self.generation.prompts[0]) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": generated,
        }
