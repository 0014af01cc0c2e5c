"""What the two generating routes share: reading settings, and the layout of answers and streams."""

import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from forerun._api.handle import Update
from forerun._api.runtime import Prompt
from forerun._events import Event, chunk_of, result_of
from forerun._results import Chunk, Result, Stats
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.openai.errors import error_body
from forerun._server.openai.schemas import GenerationRequest, Object, TokenizeRequest
from forerun._server.protocol import PreparedRequest, ServedModel
from forerun._server.wire import to_json
from forerun._settings.generation import Settings
from forerun._settings.structure import CONSTRAINTS

_IMPOSSIBLE = -9999.0  # stands for minus infinity, which JSON lacks


class PreparedChoices(PreparedRequest):
    """A request whose answer is a list of choices. Choice i is sample i % n of prompt i // n."""

    stream_type = "text/event-stream"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationRequest, prompts: int) -> None:
        if body.stream_options and not body.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options")
        self.n = body.n or 1
        super().__init__(model, stream=bool(body.stream), answers=prompts * self.n)
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._stats: dict[int, Stats] = {}  # of the streamed choices that have ended

    @abstractmethod
    def choice(self, index: int, result: Result | None) -> Object:
        """A whole choice. It has no result if nothing was to be generated."""

    @abstractmethod
    def delta(self, index: int, chunk: Chunk) -> Object:
        """What a chunk adds to a streamed choice."""

    def generate(
        self, prompts: Sequence[Prompt], settings: Object, asked: int | None, called: float
    ) -> None:
        """Sets `generation`. `asked` is the request's own `max_tokens`.

        Unless it is streamed, an answer holds all its logprobs until it ends, so they are limited.
        """
        runtime, note = self.model.runtime, None
        if (top := settings.get("logprobs")) is not None and not self.stream:
            share = limits.LOGPROBS // (self.answers * (1 + top))
            if share < min(settings.get("max_tokens") or math.inf, runtime.room.tokens):
                limit = f"an answer that is not streamed holds at most {limits.LOGPROBS:,} logprobs"
                if asked and self.answers > 1:
                    raise ApiError(
                        f"{limit}, which is {share:,} tokens for each of these {self.answers} "
                        "choices; lower max_tokens, n or the top logprobs, or set stream",
                        "max_tokens",
                    )
                settings = settings | {"max_tokens": share}
                note = f"{limit}, so each choice ends by {share:,} tokens"
        self.generation = runtime.generation(prompts, settings, n=self.n, called=called)
        self.generation.notes += filter(None, [note])

    def usage(self, stats: Mapping[int, Stats]) -> Object:
        """From each choice's stats. A prompt counts once, however many samples it has."""
        firsts = [entry for index, entry in stats.items() if index % self.n == 0]
        return usage_of(
            sum(entry.prompt_tokens for entry in firsts),
            sum(entry.cached_tokens for entry in firsts),
            sum(entry.generated_tokens for entry in stats.values()),
            sum(entry.reasoning_tokens for entry in stats.values()),
        )

    def whole(self, outputs: list[list[Event]]) -> Object:
        results = dict(enumerate(map(result_of, outputs)))
        choices = [self.choice(index, results.get(index)) for index in range(self.answers)]
        if len(choices) > 1:
            choices = [choice | _ending(results.get(i)) for i, choice in enumerate(choices)]
        usage = self.usage({index: result.stats for index, result in results.items()})
        body = self._envelope(self.whole_object, choices) | {"usage": usage}
        return body | _ending(results.get(0))

    def frames(self, update: Update) -> str:
        chunk = chunk_of(update.events)
        if not chunk.tokens:  # the protocol has no place for prefill progress
            return ""
        if chunk.stats:
            self._stats[update.output] = chunk.stats
        delta = self.delta(update.output, chunk)
        return self.frame([delta], guessed=chunk.guessed, **_ending(chunk))

    def closing_frames(self) -> str:
        usage = self.frame([], usage=self.usage(self._stats)) if self._include_usage else ""
        return usage + _server_sent_event("[DONE]")

    def error_frames(self, error: ApiError) -> str:
        return _server_sent_event(to_json(error_body(error)))

    def frame(self, choices: list[Object], **more: object) -> str:
        if self._include_usage:
            more.setdefault("usage", None)
        return _server_sent_event(to_json(self._envelope(self.chunk_object, choices) | more))

    def token_name(self, token: int) -> str:
        """Part of a character is written out as its bytes, so that tokens stay distinct."""
        spelling = self.model.runtime.vocabulary.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def added_bytes(self, token: int) -> bytes:
        """What a generated token adds to the text. An end token adds nothing."""
        runtime = self.model.runtime
        return b"" if token in runtime.end_tokens else runtime.vocabulary.token_bytes(token)

    def _envelope(self, kind: str, choices: list[Object]) -> Object:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.model.name,
            "choices": choices,
        }


def _server_sent_event(data: str) -> str:
    return f"data: {data}\n\n"


def _ending(item: Chunk | Result | None) -> Object:
    return {"timings": item.stats.to_dict(), "seed": item.seed} if item and item.stats else {}


def usage_of(prompt: int, cached: int, generated: int, reasoning: int = 0) -> Object:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def settings_of(body: GenerationRequest | TokenizeRequest, defaults: Mapping[str, Any]) -> Object:
    """The server's defaults, overridden by the request. Each route reads `logprobs` itself."""
    names = type(body).model_fields.keys() & Settings.__annotations__.keys() - {"logprobs"}
    given = {name: value for name in names if (value := getattr(body, name)) is not None}
    format = body.response_format if isinstance(body, GenerationRequest) else None
    if format and (schema := format.as_schema()) is not None:
        if "json_schema" in given:
            raise ApiError("give response_format or json_schema, not both", "response_format")
        given["json_schema"] = schema
    if format or given.keys() & CONSTRAINTS:
        names -= {*CONSTRAINTS}  # the request's constraint replaces the server's, of any kind
    if (messages := getattr(body, "messages", None)) and messages[-1]["role"] != "assistant":
        names -= {"continue_final_message"}  # as a default, it is for the chats that it suits
    kept = {name: value for name, value in defaults.items() if name in names}
    if variables := kept.get("chat_template_kwargs"):
        given["chat_template_kwargs"] = variables | given.get("chat_template_kwargs", {})
    return kept | given


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
