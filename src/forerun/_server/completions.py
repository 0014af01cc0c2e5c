"""/v1/completions"""

import codecs
from collections.abc import Mapping
from typing import Any

from forerun._api.model import Model
from forerun._results import Chunk, Logprob, Result, Stats
from forerun._server import limits
from forerun._server.errors import Refusal
from forerun._server.orders import Order, finite, settings_of, token_name, usage_of
from forerun._server.shapes import CompletionRequest, Object
from forerun._settings.generation import check_settings

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI: a raw text may never end by itself


class _Cursor:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self, start: int) -> None:
        self.at = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        """Returns the place of the character in which these bytes begin."""
        began = self.at
        self.at += len(self._decoder.decode(data))
        return began


class CompletionOrder(Order):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: Model, body: CompletionRequest, defaults: Mapping[str, Any], called: float
    ) -> None:
        is_many = isinstance(body.prompt, list) and body.prompt and type(body.prompt[0]) is not int
        prompts: Any = body.prompt if is_many else [body.prompt]
        super().__init__(model, body, len(prompts))
        if self.choices > limits.CHOICES:
            raise Refusal(
                f"{len(prompts)} prompts times n={self.n} is over the limit of {limits.CHOICES} "
                "choices; split the request",
                "prompt",
            )
        if body.best_of not in (None, self.n):
            message = "best_of is supported only if it equals n; ask for n with logprobs and choose"
            raise Refusal(message, "best_of")
        if body.response_format and body.response_format.description:
            message = "a raw prompt has no place for a schema's description; put it in the prompt"
            raise Refusal(message, "response_format.json_schema.description")
        settings = {"max_tokens": _DEFAULT_MAX_TOKENS, "logprobs": body.logprobs}
        settings |= settings_of(body, defaults)
        self._echo, self._has_logprobs = bool(body.echo), body.logprobs is not None
        self._generates = settings["max_tokens"] != 0
        self._ids: list[list[int]] = []
        if self._echo or not self._generates:
            self._ids = [model._fitting_ids(prompt) for prompt in prompts]
        self._echoes = [self._text_of(prompt) if self._echo else "" for prompt in prompts]
        if self._echo and body.logprobs is not None:
            if sum(map(len, self._ids)) * self.n > limits.SCORED_TOKENS:
                raise Refusal(
                    f"echo gives logprobs for at most {limits.SCORED_TOKENS:,} tokens; split the "
                    "request",
                    "prompt",
                )
            self.scores = model._scores(self._ids, body.logprobs)
        if self._generates:
            self.samples = model._samples(prompts, self.n, settings, called)
        else:
            check_settings(settings | {"max_tokens": None})
        self._cursors = [_Cursor(len(echo)) for echo in self._echoes for _ in range(self.n)]

    def choice(self, index: int, result: Result | None) -> Object:
        choice = self._opening(index)
        if result:
            rest = self.delta(index, result)
            choice["text"] += rest["text"]
            choice["finish_reason"] = rest["finish_reason"]
            for name, column in (rest["logprobs"] or {}).items():
                choice["logprobs"][name] += column
        return choice

    def delta(self, index: int, chunk: Chunk | Result) -> Object:
        logprobs = None
        if chunk.logprobs is not None:
            tokenizer, cursor = self.tokenizer, self._cursors[index]
            added = (b"" if tokenizer._is_end(t) else tokenizer._bytes(t) for t in chunk.tokens)
            offsets = [cursor.advance(data) for data in added]
            logprobs = self._columns(chunk.tokens, [*chunk.logprobs], offsets)
        return {
            "index": index,
            "text": chunk.text,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }

    def openings(self) -> list[Object]:
        if self._generates and not self._echo:
            return []
        return [self._opening(index) for index in range(self.choices)]

    def usage(self, stats: Mapping[int, Stats]) -> Object:
        if self._generates and not self.scored:
            return super().usage(stats)
        # Scoring computes every position, so nothing came from an earlier request.
        generated = sum(entry.generated_tokens for entry in stats.values())
        return usage_of(sum(map(len, self._ids)), 0, generated)

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def _opening(self, index: int) -> Object:
        """A choice as it is before anything is generated."""
        number, logprobs = index // self.n, None
        if self._has_logprobs and self._echo:
            ids, cursor = self._ids[number], _Cursor(0)
            offsets = [cursor.advance(self.tokenizer._bytes(token)) for token in ids]
            unseen = cursor.at - len(self._echoes[number])  # a start token, or a space put first
            offsets = [max(0, offset - max(0, unseen)) for offset in offsets]
            logprobs = self._columns(ids, [None, *self.scored.get(number, [])], offsets)
        elif self._has_logprobs:
            logprobs = self._columns([], [], [])
        return {
            "index": index,
            "text": self._echoes[number],
            "logprobs": logprobs,
            "finish_reason": None if self._generates else "length",
        }

    def _columns(self, ids: list[int], entries: list[Logprob | None], offsets: list[int]) -> Object:
        return {
            "tokens": [token_name(self.tokenizer._bytes(token)) for token in ids],
            "token_logprobs": [entry and finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens, and the one that is there."""
        top: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(token_name(self.tokenizer._bytes(token)), finite(logprob))
        return top
