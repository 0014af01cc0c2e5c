"""Checks what callers give, and turns it into the engine's jobs."""

import functools
import numbers
import os
import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from forerun._backends.protocol import Feature
from forerun._engine.clock import Clock
from forerun._engine.engine import Engine
from forerun._engine.jobs import Generation, fresh_seed, sampling_for
from forerun._engine.output import OutputProcessor
from forerun._errors import ContextLengthError, SettingError
from forerun._results import Info
from forerun._settings.generation import GenerationSettings, resolve_settings
from forerun._settings.options import LoadOptions
from forerun._settings.structure import tool_use
from forerun._text.chat import encode_chat
from forerun._text.shaping import Shaper
from forerun._text.vocabulary import Vocabulary

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    engine: Engine
    info: Info
    options: LoadOptions
    vocabulary: Vocabulary
    end_tokens: Set[int]
    defaults: Mapping[str, Any]  # settings from the backend and the model's generation config
    cache_tokens: int
    lacks: Mapping[Feature, str]
    load_ms: float

    def generations(
        self,
        prompt: Prompt,
        layers: Sequence[Mapping[str, object]],
        receivers: Sequence[Callable[[Any], None]],
        called: float,
    ) -> list[Generation]:
        """A job for each receiver: different samples of one prompt."""
        settings = self._settings(layers)
        began = time.perf_counter()
        use = tool_use(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        tools = settings.tools if use else None
        ids = self.prompt_ids(prompt, settings.chat_template_kwargs, tools)
        room = self.require_room(len(ids), to_generate=True)
        limit = min(room, len(ids) + (settings.max_tokens or room))
        seed = fresh_seed() if settings.seed is None else settings.seed
        samplings = [
            sampling_for(settings, seed, sample, self.info.vocabulary)
            for sample in range(len(receivers))
        ]
        noise_seeds = [sampling.noise_seed for sampling in samplings]
        shapes = self._shaper.shapes(settings, use, ids if _is_chat(prompt) else None, noise_seeds)
        tokenize_seconds = time.perf_counter() - began
        salt, jobs = self.new_cache_salt(), []
        for deliver, sampling, shape in zip(receivers, samplings, shapes, strict=True):
            clock = Clock(self.load_ms, called, tokenize_seconds, len(ids))
            output = OutputProcessor(
                self.vocabulary, self.end_tokens, settings, shape, seed, clock, deliver
            )
            salt = os.urandom(16) if "rewinding" in self.lacks else salt
            jobs.append(Generation(ids, limit, salt, settings, sampling, output))
        return jobs

    def new_cache_salt(self) -> bytes:
        """Without the prefix cache, only the samples of one prompt share their work."""
        shares = self.options.prefix_cache and "rewinding" not in self.lacks
        return b"" if shares else os.urandom(16)

    def require(self, feature: Feature, asked: str) -> None:
        if feature in self.lacks:
            raise SettingError(f"{asked} cannot be used: {self.lacks[feature]}")

    def prompt_ids(
        self,
        prompt: Prompt,
        keywords: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        if _is_chat(prompt):
            messages: Any = prompt
            ids = encode_chat(self.vocabulary, messages, tools, keywords or {})
        elif keywords:
            raise SettingError("chat_template_kwargs needs a prompt that is a list of messages")
        elif tools:
            raise SettingError("tools need a prompt that is a list of messages (not --raw)")
        elif isinstance(prompt, str):
            ids = self.vocabulary.encode(prompt, True) if prompt else []
        else:
            ids = self.token_ids(prompt, "a prompt must be a string, token ids or messages")
        if not ids:
            raise SettingError("the prompt is empty; give some text, token ids or messages")
        if max(ids) >= self.info.vocabulary:  # ids given as such have been checked
            raise SettingError(
                f"the tokenizer gives token id {max(ids)}, which is out of range; this model's ids "
                f"are 0 to {self.info.vocabulary - 1}, so the tokenizer may be another model's"
            )
        return ids

    def token_ids(
        self, given: Any, complaint: str = "token ids must be whole numbers"
    ) -> list[int]:
        items = given.tolist() if hasattr(given, "tolist") else given  # arrays and tensors
        if not isinstance(items, Sequence) or isinstance(items, str | bytes):
            raise SettingError(f"{complaint}, not {type(given).__name__}")
        for item in items:
            if type(item) is not int and (
                type(item) is bool or not isinstance(item, numbers.Integral)
            ):
                raise SettingError(f"{complaint}, not a list with {type(item).__name__} in it")
        ids = [int(item) for item in items]
        self._require_known(min(ids, default=0))
        self._require_known(max(ids, default=0))
        return ids

    def require_room(self, tokens: int, *, to_generate: bool) -> int:
        """Returns the most tokens that a sequence can come to."""
        room = min(self.info.context, self.cache_tokens)
        if tokens + to_generate <= room:
            return room
        limit = f"the context is {room}"
        remedy = "raise context" if self.options.context else "use a model with a longer context"
        if self.info.backend in ("onnx", "executorch") and room == self.cache_tokens:
            remedy = "export the model again with a larger context"
        if room < self.info.context:
            limit, remedy = f"the KV cache holds {room}", "raise cache_bytes"
        full = ", which leaves no room for an answer" if tokens == room else ""
        message = f"the prompt has {tokens} tokens and {limit}{full}; shorten it, or {remedy}"
        raise ContextLengthError(message, tokens, room)

    @functools.cached_property
    def _shaper(self) -> Shaper:
        return Shaper(self.vocabulary, self.info.vocabulary, self.end_tokens)

    def _settings(self, layers: Sequence[Mapping[str, object]]) -> GenerationSettings:
        settings = resolve_settings(self.defaults, *layers)
        self._require_known(max(settings.logit_bias or [0]), " in logit_bias")
        if settings.speculate == "draft" and not self.options.draft_model:
            raise SettingError('speculate="draft" needs a model loaded with draft_model')
        if settings.speculate not in ("auto", "off"):
            self.require("rewinding", f'speculate="{settings.speculate}"')
        if settings.speculate == "lookahead" or any(layer.get("lookahead") for layer in layers):
            self.require("trees", "lookahead")
        if settings.logprobs is not None:
            self.require("logits", "logprobs")
        if settings.logprobs and settings.logprobs > self.info.vocabulary:
            return replace(settings, logprobs=self.info.vocabulary)
        return settings

    def _require_known(self, token: int, place: str = "") -> None:
        if not 0 <= token < self.info.vocabulary:
            raise SettingError(
                f"token id {token}{place} is out of range; this model's ids are 0 to "
                f"{self.info.vocabulary - 1}"
            )


def _is_chat(prompt: Prompt) -> bool:
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    return is_list and bool(prompt) and isinstance(prompt[0], Mapping)
