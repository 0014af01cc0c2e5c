"""What the two generating routes share: settings, and the work that a request comes to."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from forerun._api.bundle import Bundle
from forerun._api.model import Model
from forerun._results import Chunk, Logprob, Result, Stats
from forerun._server.errors import Refusal
from forerun._server.shapes import GenerationRequest, Object
from forerun._settings.generation import Settings
from forerun._settings.structure import CONSTRAINTS

_IMPOSSIBLE = -9999.0  # stands for minus infinity, which JSON lacks


class Order(ABC):
    """A request that is checked, tokenized and ready to start, and the layout of its answer.

    Making one is slow, so it happens off the event loop. Choice i is sample i % n of prompt i // n.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, body: GenerationRequest, prompts: int) -> None:
        if body.stream_options and not body.stream:
            raise Refusal("stream_options needs stream to be true", "stream_options")
        self.id, self.created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self.stream = bool(body.stream)
        self.include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.n = body.n or 1
        self.choices = prompts * self.n
        self.tokenizer = model.tokenizer
        self.samples: Bundle[Chunk] = model._samples([], 1, {}, 0.0)  # one job a choice, or none
        self.scores: Bundle[list[Logprob]] = model._scores([], 0)  # run before the samples
        self.scored: dict[int, list[Logprob]] = {}  # what `scores` gave, by prompt

    @abstractmethod
    def choice(self, index: int, result: Result | None) -> Object:
        """A whole choice. It has no result if nothing was to be generated."""

    @abstractmethod
    def delta(self, index: int, chunk: Chunk) -> Object:
        """What a chunk adds to a streamed choice."""

    def openings(self) -> list[Object]:
        """What is streamed before any chunk."""
        return []

    def usage(self, stats: Mapping[int, Stats]) -> Object:
        """From each choice's stats. A prompt counts once, however many samples it has."""
        firsts = [entry for index, entry in stats.items() if index % self.n == 0]
        return usage_of(
            sum(entry.prompt_tokens for entry in firsts),
            sum(entry.cached_tokens for entry in firsts),
            sum(entry.generated_tokens for entry in stats.values()),
        )


def usage_of(prompt: int, cached: int, generated: int) -> Object:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def settings_of(body: GenerationRequest, defaults: Mapping[str, Any]) -> Object:
    """The request's settings over the server's. `logprobs` differs by route, and is left out."""
    names = type(body).model_fields.keys() & Settings.__annotations__.keys() - {"logprobs"}
    given = {name: value for name in names if (value := getattr(body, name)) is not None}
    if body.response_format and (schema := body.response_format.as_schema()) is not None:
        if "json_schema" in given:
            raise Refusal("give response_format or json_schema, not both", "response_format")
        given["json_schema"] = schema
    if body.response_format or given.keys() & CONSTRAINTS:
        names -= {*CONSTRAINTS}  # the request's constraint replaces the server's, of any kind
    kept = {name: value for name, value in defaults.items() if name in names}
    if variables := kept.get("chat_template_kwargs"):
        given["chat_template_kwargs"] = variables | given.get("chat_template_kwargs", {})
    return kept | given


def token_name(spelling: bytes) -> str:
    """Part of a character is written out as its bytes, so that tokens stay distinct."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
