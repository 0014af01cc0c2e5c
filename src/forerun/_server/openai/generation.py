"""What the two generating routes share: reading settings, and the layout of answers and streams."""

import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from forerun._api.handle import Update
from forerun._api.runtime import Prompt
from forerun._events import Event, chunk_of, result_of
from forerun._results import Chunk, Result, Stats
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import UNLIMITED, Object, declared_settings
from forerun._server.logprobs import held_tokens
from forerun._server.openai.errors import error_body
from forerun._server.openai.schemas import GenerationRequest
from forerun._server.progress import ProgressReports
from forerun._server.protocol import PreparedRequest, event_framing
from forerun._server.served import ServedModel
from forerun._server.wire import server_sent_event, to_json

FRAMING = event_framing(error_body)
# The names that clients have for two settings.
_MOST_TOKENS = ("max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_new_tokens")
_THOUGHT_TOKENS = ("max_reasoning_tokens", "reasoning_budget_tokens", "thinking_budget_tokens")


class PreparedChoices(PreparedRequest):
    """A request whose answer is a list of choices. Choice i is sample i % n of prompt i // n."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationRequest, prompts: int) -> None:
        if body.stream_options and not body.stream:
            raise ApiError("stream_options needs stream to be true", "stream_options")
        self.n = body.n or 1
        super().__init__(model, answers=prompts * self.n, samples=self.n)
        self._streams, self._progress = body.streams, ProgressReports(body)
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
        if not self._streams and (share := held_tokens(self.model, settings, self.answers)):
            limit = f"an answer that is not streamed holds at most {limits.LOGPROBS:,} logprobs"
            if asked not in (None, UNLIMITED) and self.answers > 1:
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
        if not chunk.tokens:
            progress = self._progress.of(update)
            return self.frame([self.delta(update.output, chunk)], **progress) if progress else ""
        if chunk.stats:
            self._stats[update.output] = chunk.stats
        delta = self.delta(update.output, chunk)
        return self.frame([delta], guessed=chunk.guessed, **_ending(chunk))

    def closing_frames(self) -> str:
        usage = self.frame([], usage=self.usage(self._stats)) if self._include_usage else ""
        return usage + server_sent_event("[DONE]")

    def frame(self, choices: list[Object], **more: object) -> str:
        if self._include_usage:
            more.setdefault("usage", None)
        return server_sent_event(to_json(self._envelope(self.chunk_object, choices) | more))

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


def settings_of(body: GenerationRequest) -> Object:
    """What a request sets. Each route reads `logprobs` itself."""
    given = declared_settings(body, type(body)) | body.sampling()
    given.pop("logprobs", None)
    if bounds := _values(body, _MOST_TOKENS):
        given["max_tokens"] = min(bounds, key=lambda n: math.inf if n == UNLIMITED else n)
    if budgets := [budget for budget in _values(body, _THOUGHT_TOKENS) if budget != UNLIMITED]:
        given["max_reasoning_tokens"] = min(budgets)
    if format := body.response_format:
        if (schema := format.as_schema()) is not None and "json_schema" in given:
            raise ApiError("give response_format or json_schema, not both", "response_format")
        given.setdefault("json_schema", schema)
    return given


def _values(body: GenerationRequest, names: Sequence[str]) -> list[int]:
    declared = [name for name in names if name in type(body).model_fields]
    return [value for name in declared if (value := getattr(body, name)) is not None]
