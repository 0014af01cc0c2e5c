"""What the two generating routes share: the layout of answers and streams."""

import functools
import json
import time

from forerun._api.handle import Update
from forerun._api.runtime import Prompt
from forerun._events import End, Event, Text, Thought, Token, ToolArguments, ToolCall
from forerun._results import Logprob
from forerun._server import limits
from forerun._server.fields import Object
from forerun._server.logprobs import finite, held_tokens
from forerun._server.ollama.lines import Layout, envelope, line, nanoseconds
from forerun._server.ollama.options import notes_on
from forerun._server.ollama.schemas import AnswerRequest
from forerun._server.progress import ProgressReports
from forerun._server.protocol import PreparedRequest
from forerun._server.served import ServedModel
from forerun._server.wire import to_json


class PreparedAnswer(PreparedRequest):
    """Unless a subclass calls `generate`, the answer only says that the model is loaded."""

    def __init__(
        self, model: ServedModel, body: AnswerRequest, called: float, layout: Layout
    ) -> None:
        super().__init__(model)
        self.notes += notes_on(model, body)
        self._called, self._load_ms = called, 1000 * (time.perf_counter() - called)
        self._layout, self._streams, self._progress = layout, body.streams, ProgressReports(body)
        self._call: ToolCall | None = None  # held back until its arguments are complete
        self._arguments: list[str] = []

    def generate(self, prompt: Prompt, settings: Object) -> None:
        """Unless it is streamed, an answer holds all its logprobs, so they are limited."""
        if not self._streams and (most := held_tokens(self.model, settings)):
            settings = settings | {"max_tokens": most}
            limit = f"an answer that is not streamed holds at most {limits.LOGPROBS:,} logprobs"
            self.notes.append(f"{limit}, so it ends by {most:,} tokens")
        self.generation = self.model.runtime.generation([prompt], settings, called=self._called)

    def said(self, events: list[Event]) -> Object:
        """The fields of a message that these events complete. It sees each event once, in order."""
        parts: dict[str, list[str]] = {"content": [], "thinking": []}
        calls: list[Object] = []
        for event in events:
            if self._call and isinstance(event, ToolCall | Text | Thought | End):
                arguments = "".join(self._arguments)
                if call := _whole_call(self._call, arguments):
                    calls.append(call)
                else:
                    parts["content"].append(_call_as_text(self._call, arguments))
                self._call, self._arguments = None, []
            match event:
                case Text(text):
                    parts["content"].append(text)
                case Thought(text):
                    parts["thinking"].append(text)
                case ToolCall():
                    self._call = event
                case ToolArguments(_, text):
                    self._arguments.append(text)
        said = {name: "".join(texts) for name, texts in parts.items()} | {"tool_calls": calls}
        return {name: value for name, value in said.items() if value}

    def ending(self, end: End) -> Object:
        """What only the last line has."""
        stats = end.stats
        return {
            "total_duration": nanoseconds(stats.total_ms),
            "load_duration": nanoseconds(self._load_ms),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_cached_count": stats.cached_tokens,
            "prompt_eval_duration": nanoseconds(stats.vision_ms + stats.prefill_ms),
            "eval_count": stats.generated_tokens,
            "eval_duration": nanoseconds(stats.decode_ms),
            "timings": stats.to_dict(),
            "seed": end.seed,
        }

    def whole(self, outputs: list[list[Event]]) -> Object:
        if not outputs:
            return envelope(self.model.name, self._layout({}), "load")
        events, end = outputs[0], outputs[0][-1]
        assert isinstance(end, End)
        return self._last(self._layout(self.said(events)) | self._logprobs(events), end)

    def frames(self, update: Update) -> str:
        said = self.said(update.events)
        more = self._logprobs(update.events) | self._progress.of(update)
        frames = line(envelope(self.model.name, self._layout(said) | more)) if said or more else ""
        # Some clients read no text from the last line, and some no calls.
        if update.last and isinstance(end := update.events[-1], End):
            frames += line(self._last(self._layout({}), end))
        return frames

    def _last(self, fields: Object, end: End) -> Object:
        reason = "length" if end.finish_reason == "length" else "stop"
        return envelope(self.model.name, fields, reason) | self.ending(end)

    def _logprobs(self, events: list[Event]) -> Object:
        ends = self.model.runtime.end_tokens
        entries = [
            functools.partial(self._entry, event.logprob)  # see `to_json`
            for event in events
            if isinstance(event, Token) and event.logprob and event.id not in ends
        ]
        return {"logprobs": entries} if entries else {}

    def _entry(self, entry: Logprob) -> Object:
        top = {"top_logprobs": [self._token(*pair) for pair in entry.top]} if entry.top else {}
        return self._token(entry.token, entry.logprob) | top

    def _token(self, token: int, logprob: float) -> Object:
        spelling = self.model.runtime.vocabulary.token_bytes(token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": list(spelling),
        }


def _whole_call(call: ToolCall, arguments: str) -> Object | None:
    """None if it was cut short, or has a number that is too large to write again."""
    try:
        to_json(value := json.loads(arguments))
    except (ValueError, RecursionError):
        return None
    return {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": value}}


def _call_as_text(call: ToolCall, arguments: str) -> str:
    """Ollama's form has no place for half a call, and a client would run whatever it is given."""
    return f'{{"name": {json.dumps(call.name)}, "arguments": {arguments}'
