"""A loaded model as the package itself sees it. Checks what callers give, and makes requests."""

import functools
import os
import time
from array import array
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forerun._api.adapters import AdapterChoice
from forerun._api.checks import checked_ids, checked_settings
from forerun._api.handle import RequestHandle
from forerun._api.uses import require_use
from forerun._backends.protocol import Feature
from forerun._cache.prompt import PlacedPicture, SharedPrompt
from forerun._engine.clock import Clock
from forerun._engine.engine import Engine
from forerun._engine.jobs import Generation, Scoring, fresh_seed, sampling_for
from forerun._engine.output import OutputProcessor, ScoreProcessor
from forerun._errors import SettingError, setting_error
from forerun._events import ScoredTokens
from forerun._results import Info
from forerun._settings.generation import GenerationSettings
from forerun._settings.options import LoadOptions
from forerun._settings.structure import tool_use
from forerun._text.chat import ChatPrompt, chat_prompt, encode_chat
from forerun._text.infill import InfillIds, infill_ends, infill_ids
from forerun._text.output_parser import OutputParserFactory
from forerun._text.room import Room
from forerun._text.stop_strings import NewStops, StopStrings
from forerun._text.turn_starts import turn_starts
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

if TYPE_CHECKING:
    from forerun._api.retriever import Retriever

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

CHAT_SETTINGS = (
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
    "max_reasoning_tokens",
)
_NOT_IDS = "token ids must be whole numbers"


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What `Model` wraps. The server and the terminal get it from `runtime_of`."""

    engine: Engine
    info: Info
    options: LoadOptions
    vocabulary: Vocabulary
    end_tokens: Set[int]
    suppressed: Set[int]  # the model's makers rule these out; only a logit_bias brings one back
    defaults: Mapping[str, Any]  # settings from the backend and the model's generation config
    cache_tokens: int
    longest_context: int  # that a load of this model may ask for
    needs_checkpoints: bool  # the cache has to be told where later requests may go on from
    lacks: Mapping[Feature, str]
    adapters: AdapterChoice
    load_ms: float = 0.0
    retriever: "Retriever | None" = None  # if the model embeds or reranks

    @property
    def chat_template(self) -> str | None:
        """The default template's source, or None if the model has no usable one."""
        template = self.vocabulary.templates.get("default")
        return None if isinstance(template, BrokenTemplate) else template

    @functools.cached_property
    def room(self) -> Room:
        """The most tokens that a sequence may have, and what would allow more."""
        tokens = min(self.info.context, self.cache_tokens)
        limit = f"the context is {tokens}"
        remedy = "use a model with a longer context"
        if tokens < self.longest_context:
            remedy = f"raise context (--context), which may go up to {self.longest_context}"
        if self.info.backend in ("onnx", "executorch") and tokens == self.cache_tokens:
            remedy = "export the model again with a larger context"
        if tokens < self.info.context:
            limit, remedy = f"the KV cache holds {tokens}", "raise cache_bytes (--cache-bytes)"
        return Room(tokens, limit, remedy)

    def generation(
        self,
        prompts: Sequence[Prompt],
        settings: Mapping[str, object],
        *,
        n: int = 1,
        called: float | None = None,
        new_stops: NewStops = StopStrings,
    ) -> RequestHandle:
        """A request, not yet started, whose output i is sample i % n of prompt i // n.

        The times in its stats count from `called`, a reading of time.perf_counter(), or from now.
        """
        self.require_use("completion")
        handle, called = RequestHandle(self.engine), called or time.perf_counter()
        for prompt in prompts[1:]:  # before any work is done for the others
            if isinstance(prompt, str):
                self.vocabulary.refuse_if_far_too_long(prompt, self.room)
        for prompt in prompts:
            self.add_samples(handle, prompt, [settings], n, called, new_stops)
        return handle

    def scoring(
        self,
        texts: Sequence[list[int]],
        first: int,
        top: int,
        *,
        lora: str | None = None,
        pictures: Sequence[PlacedPicture] = (),
    ) -> RequestHandle:
        """A request, not yet started, with an output for each text.

        It scores each token from index `first` on, with the `top` likeliest tokens in its place.
        """
        handle, top = RequestHandle(self.engine), min(top, self.info.vocabulary)
        for ids in texts:
            if targets := ids[first:]:
                self.require("logits", "logprobs", setting="logprobs")
                self._add_scoring(
                    handle, self.shared(ids[:-1], lora, pictures), first - 1, targets, top
                )
            else:
                handle.add_ended(ScoredTokens([]))
        return handle

    def logits(self, ids: list[int], lora: str | None = None) -> RequestHandle:
        """A request, not yet started, whose one output has the logits after each of these ids."""
        handle = RequestHandle(self.engine)
        self._add_scoring(handle, self.shared(ids, lora), 0, [], 0)
        return handle

    def embedding(
        self,
        texts: Any,
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        label: str = "texts",
        return_errors: bool = False,
    ) -> RequestHandle:
        """A request, not yet started, with an output for each text: one `Embedded`.

        A text is a string, or token ids that are read as they are. Errors call the texts `label`.
        With `return_errors`, one that is refused gets a `Failure`, and the others go on.
        """
        from forerun._api.retriever import Asked

        self.require_use("embedding")
        assert self.retriever
        asked = Asked(texts, label, truncate, return_errors)
        return self.retriever.embedding(self, asked, dimensions, prompt_name)

    def reranking(
        self,
        query: Any,
        documents: Any,
        *,
        truncate: bool = False,
        label: str = "documents",
        return_errors: bool = False,
    ) -> RequestHandle:
        """Like `embedding`, with one `Ranked` for each document. Ids have no special tokens."""
        from forerun._api.retriever import Asked

        self.require_use("rerank")
        assert self.retriever
        asked = Asked(documents, label, truncate, return_errors)
        return self.retriever.reranking(self, query, asked)

    def add_samples(
        self,
        handle: RequestHandle,
        prompt: Prompt,
        layers: Sequence[Mapping[str, object]],
        n: int,
        called: float,
        new_stops: NewStops = StopStrings,
    ) -> None:
        """Adds `n` outputs for one prompt, or raises and adds none.

        `layers` are mappings of settings, of which later ones override earlier ones.
        """
        self.require_use("completion")
        settings = checked_settings(self, layers)
        began = time.perf_counter()
        use = tool_use(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        tools = settings.tools if use else None
        prompt = self.with_suffix(prompt, settings.suffix)
        chat = self._chat_prompt(prompt, settings, tools)
        ids = self._within_vocabulary(chat.ids) if chat else self.prompt_ids(prompt)
        room = self.require_room(len(ids), to_generate=True)
        limit = min(room, len(ids) + (settings.max_tokens or room))
        seed = fresh_seed() if settings.seed is None else settings.seed
        samplings = [sampling_for(settings, seed, i, self.info.vocabulary) for i in range(n)]
        noise_seeds = [sampling.noise_seed for sampling in samplings]
        factory = self._infill_parsers if isinstance(prompt, InfillIds) else self._parser_factory
        parsers = factory.parsers(settings, use, chat, noise_seeds, new_stops)
        is_resumable = self.needs_checkpoints and self.options.prefix_cache
        starts = turn_starts(chat) if chat and is_resumable else []
        if isinstance(prompt, InfillIds) and is_resumable and prompt.gap_start > 1:
            starts = [prompt.gap_start]
        if chat and chat.unread:
            names = ", ".join(map(ascii, chat.unread))[:200]
            handle.notes.append(f"in chat_template_kwargs, the chat template never reads {names}")
        tokenize_seconds = time.perf_counter() - began
        shared = self.shared(ids, settings.lora, chat.pictures if chat else ())
        handle.prompts.append(ids)
        for sampling, parser in zip(samplings, parsers, strict=True):
            clock = Clock(self.load_ms, called, tokenize_seconds, len(ids))
            ends, post = factory.end_tokens, handle.next_post()
            output = OutputProcessor(self.vocabulary, ends, settings, parser, seed, clock, post)
            shared = self.shared(ids) if "rewinding" in self.lacks else shared
            handle.add(Generation(shared, limit, starts, settings, sampling, output))

    def require_use(self, use: str) -> None:
        """Refuses "completion", "embedding" or "rerank" if the model is not made for that."""
        info = self.info
        require_use(info.source, use, info.capabilities, info.notes, python=True)

    def require(self, feature: Feature, asked: str, *, setting: str | None = None) -> None:
        """Refuses what was `asked` if the backend lacks the feature that it needs."""
        self.require_use("completion")
        if feature in self.lacks:
            raise setting_error(setting, f"{asked} cannot be used: {self.lacks[feature]}")

    def fitting_ids(self, prompt: Prompt) -> list[int]:
        """The ids of a prompt that nothing is generated from, so it may fill the whole context."""
        ids = self.prompt_ids(prompt)
        self.require_room(len(ids), to_generate=False)
        return ids

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        return self.ids_and_pictures(prompt)[0]

    def ids_and_pictures(self, prompt: Prompt) -> tuple[list[int], Sequence[PlacedPicture]]:
        self.require_use("completion")
        pictures: Sequence[PlacedPicture] = ()
        if _is_chat(prompt):
            messages: Any = prompt
            chat = chat_prompt(self.vocabulary, messages, None, {}, room=self.room)
            ids, pictures = chat.ids, chat.pictures
        elif isinstance(prompt, str):
            self.vocabulary.refuse_if_far_too_long(prompt, self.room)
            ids = self.vocabulary.encode(prompt, True) if prompt else []
        else:
            ids = self.ids_to_run(prompt, "a prompt must be a string, token ids or messages")
        return self._within_vocabulary(ids), pictures

    def with_suffix(self, prompt: Prompt, suffix: str | None) -> Prompt:
        """With a suffix, the ids that ask for the text between the two."""
        if suffix is None or isinstance(prompt, InfillIds):
            return prompt
        if not isinstance(prompt, str):
            given = "a chat (add --raw)" if _is_chat(prompt) else "token ids"
            raise setting_error("suffix", f"suffix needs a prompt that is a string, not {given}")
        return infill_ids(self.vocabulary, prompt, suffix, self.room)

    def _chat_prompt(
        self, prompt: Prompt, settings: GenerationSettings, tools: list[dict[str, Any]] | None
    ) -> ChatPrompt | None:
        """None for a prompt that is not a chat, which refuses the settings that need one."""
        if _is_chat(prompt):
            messages: Any = prompt
            return chat_prompt(
                self.vocabulary,
                messages,
                tools,
                settings.chat_template_kwargs or {},
                continue_final=settings.continue_final_message,
                effort=settings.reasoning_effort,
                room=self.room,
            )
        if tools:
            message = "tools need a prompt that is a list of messages (not --raw)"
            raise setting_error("tools", message)
        for name in CHAT_SETTINGS:
            value = getattr(settings, name)
            if value or type(value) is int:
                raise setting_error(name, f"{name} needs a prompt that is a list of messages")
        return None

    def _within_vocabulary(self, ids: list[int]) -> list[int]:
        if not ids:
            raise SettingError("the prompt is empty; give some text, token ids or messages")
        self.require_own_ids(ids)
        return ids

    def require_own_ids(self, ids: Sequence[int]) -> None:
        if max(ids) >= self.info.vocabulary:  # only the tokenizer's ids are still unchecked
            raise SettingError(
                f"the tokenizer gives token id {max(ids)}, which is out of range; this model's ids "
                f"are 0 to {self.info.vocabulary - 1}, so the tokenizer may be another model's"
            )

    def ids_to_run(self, given: Any, complaint: str = _NOT_IDS, *, after: int = 0) -> list[int]:
        """`token_ids`, but a list that cannot fit `after` others is refused by its length."""
        is_list = isinstance(given, list | tuple | range | array) or getattr(given, "ndim", 0) == 1
        if is_list and len(given) > self.room.tokens:
            self.token_ids(given[:1], complaint)  # a list of something else is told so
            raise self.room.refusal(after + len(given))
        return self.token_ids(given, complaint)

    def token_ids(self, given: Any, complaint: str = _NOT_IDS) -> list[int]:
        return checked_ids(given, self.info.vocabulary, complaint)

    def require_room(self, tokens: int, *, to_generate: bool) -> int:
        """Refuses a prompt that does not fit. Returns the most tokens a sequence may have."""
        if tokens + to_generate > self.room.tokens:
            raise self.room.refusal(tokens)
        return self.room.tokens

    @functools.cached_property
    def _parser_factory(self) -> OutputParserFactory:
        return OutputParserFactory(self.vocabulary, self.info.vocabulary, self.end_tokens)

    @functools.cached_property
    def _infill_parsers(self) -> OutputParserFactory:
        ends = {*self.end_tokens, *infill_ends(self.vocabulary)}
        return OutputParserFactory(self.vocabulary, self.info.vocabulary, ends)

    def _add_scoring(
        self,
        handle: RequestHandle,
        text: SharedPrompt,
        first_row: int,
        targets: list[int],
        top: int,
    ) -> None:
        """With no targets, the output has logits instead of scores."""
        output = ScoreProcessor(targets, len(text.tokens) - first_row, handle.next_post())
        handle.add(Scoring(text, first_row, targets, top, output.deliver))

    def shared(
        self, ids: list[int], lora: str | None = None, pictures: Sequence[PlacedPicture] = ()
    ) -> SharedPrompt:
        """Sequences share cached work only if their salts are equal.

        With the prefix cache off, each prompt gets its own salt, which its samples share.
        """
        sharing = self.adapters.sharing(lora)
        if not self.options.prefix_cache or "rewinding" in self.lacks:
            sharing = sharing._replace(salt=os.urandom(16), private=True)
        return SharedPrompt(ids, sharing, self.engine.page_tokens, pictures)


def chat_ids(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    room: Room | None = None,
) -> list[int]:
    """The prompt that a request with these settings would have.

    With `room`, one that is far too long for it is refused.
    """
    return encode_chat(
        vocabulary,
        messages,
        None if settings.get("tool_choice") == "none" else settings.get("tools"),
        settings.get("chat_template_kwargs") or {},
        continue_final=bool(settings.get("continue_final_message")),
        effort=settings.get("reasoning_effort"),
        room=room,
    )


def _is_chat(prompt: Prompt) -> bool:
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    return is_list and bool(prompt) and isinstance(prompt[0], Mapping)
