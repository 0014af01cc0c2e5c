"""/v1/completions"""

import codecs
import functools
from collections.abc import Mapping
from typing import Any

from forerun._results import Chunk, Logprob, Result, Stats
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.logprobs import finite
from forerun._server.openai.generation import PreparedChoices, settings_of, usage_of
from forerun._server.openai.schemas import CompletionRequest
from forerun._server.served import ServedModel
from forerun._settings.generation import check_settings
from forerun._text.infill import infill_ends

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI: a raw text may never end by itself


class _CharacterCounter:
    """Counts the characters of a text that comes as bytes."""

    def __init__(self, start: int) -> None:
        self.at = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        """Returns the place of the character in which these bytes begin."""
        began = self.at
        self.at += len(self._decoder.decode(data))
        return began


def _can_fill(model: ServedModel, prompts: list[object], body: CompletionRequest) -> bool:
    are_texts = all(isinstance(prompt, str) for prompt in prompts)
    return bool(model.runtime.vocabulary.infill_format) and are_texts and not body.echo


class PreparedCompletion(PreparedChoices):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: ServedModel, body: CompletionRequest, called: float) -> None:
        is_many = isinstance(body.prompt, list) and body.prompt and type(body.prompt[0]) is not int
        prompts: Any = body.prompt if is_many else [body.prompt]
        super().__init__(model, body, len(prompts))
        if self.answers > limits.CHOICES:
            raise ApiError(
                f"{len(prompts)} prompts times n={self.n} is over the limit of {limits.CHOICES} "
                "choices; split the request",
                "prompt",
            )
        if body.best_of not in (None, self.n):
            message = "best_of is supported only if it equals n; ask for n with logprobs and choose"
            raise ApiError(message, "best_of")
        if body.response_format and body.response_format.description:
            message = "a raw prompt has no place for a schema's description; put it in the prompt"
            raise ApiError(message, "response_format.json_schema.description")
        settings: Object = {"max_tokens": _DEFAULT_MAX_TOKENS, "logprobs": body.logprobs}
        settings |= model.settings(given := settings_of(body), None)
        self._ends: set[int] = set()
        if settings.get("suffix") == "" and not _can_fill(model, prompts, body):
            del settings["suffix"]  # clients send an empty one for none
        if settings.get("suffix") is not None:
            if body.echo:
                raise ApiError("echo cannot be used with suffix; leave one of them out", "echo")
            self._ends = infill_ends(model.runtime.vocabulary)
        self._echo, self._has_logprobs = bool(body.echo), body.logprobs is not None
        self._generates = settings["max_tokens"] != 0
        self._ids: list[list[int]] = []
        if self._echo or not self._generates:
            suffix = settings.get("suffix")
            prompts = [model.runtime.with_suffix(prompt, suffix) for prompt in prompts]
            self._ids = [model.runtime.fitting_ids(prompt) for prompt in prompts]
        self._echoes = [self._text_of(prompt) if self._echo else "" for prompt in prompts]
        if self._echo and body.logprobs is not None:
            most = min(limits.SCORED_TOKENS, limits.LOGPROBS // (1 + body.logprobs))
            if sum(map(len, self._ids)) * self.n > most:
                raise ApiError(
                    f"echo gives logprobs={body.logprobs} for at most {most:,} tokens; split the "
                    "request",
                    "prompt",
                )
            lora = settings.get("lora")
            self.scoring = model.runtime.scoring(self._ids, 1, body.logprobs, lora=lora)
        if self._generates:
            self.generate(prompts, settings, given.get("max_tokens"), called)
        else:
            check_settings(settings | {"max_tokens": None})
        self._counters = [
            _CharacterCounter(len(echo)) for echo in self._echoes for _ in range(self.n)
        ]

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
            counter = self._counters[index]
            offsets = [counter.advance(self.added_bytes(token)) for token in chunk.tokens]
            logprobs = self._columns(chunk.tokens, [*chunk.logprobs], offsets)
        return {
            "index": index,
            "text": chunk.text,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }

    def opening_frames(self) -> list[str]:
        if self._generates and not self._echo:
            return []
        return [self.frame([self._opening(index)]) for index in range(self.answers)]

    def usage(self, stats: Mapping[int, Stats]) -> Object:
        if self._generates and not any(self.scores):
            return super().usage(stats)
        # Scoring computes every position, so nothing came from an earlier request.
        generated = sum(entry.generated_tokens for entry in stats.values())
        return usage_of(sum(map(len, self._ids)), 0, generated)

    def added_bytes(self, token: int) -> bytes:
        return b"" if token in self._ends else super().added_bytes(token)

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.model.tokenizer.decode(prompt)

    def _opening(self, index: int) -> Object:
        """A choice as it is before anything is generated."""
        number, logprobs = index // self.n, None
        if self._has_logprobs and self._echo:
            ids, counter = self._ids[number], _CharacterCounter(0)
            token_bytes = self.model.runtime.vocabulary.token_bytes
            offsets = [counter.advance(token_bytes(token)) for token in ids]
            # The tokenizer may have put a start token or a space first, which the echo lacks.
            unseen = counter.at - len(self._echoes[number])
            offsets = [max(0, offset - max(0, unseen)) for offset in offsets]
            logprobs = self._columns(ids, [None, *self.scores[number]], offsets)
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
            "tokens": [self.token_name(token) for token in ids],
            "token_logprobs": [entry and finite(entry.logprob) for entry in entries],
            "top_logprobs": [entry and functools.partial(self._top, entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens, and the actual token if it is not among them."""
        top: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(self.token_name(token), finite(logprob))
        return top
