"""Checks what callers give to embed or rerank, and makes the requests."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun._api.handle import RequestHandle
from forerun._engine.encoding import Encoding
from forerun._engine.output import Post
from forerun._engine.pooling import PoolingJob
from forerun._errors import ForerunError, SettingError, setting_error
from forerun._events import Embedded, Failure, Ranked
from forerun._models.retrieval.recipe import Input, Recipe
from forerun._models.retrieval.vectors import Readout, shortened
from forerun._settings.fields import SWITCH, whole
from forerun._text.retrieval_inputs import Inputs
from forerun._text.room import Room
from forerun._text.text_starts import TextStart, most_characters

if TYPE_CHECKING:
    from forerun._api.runtime import Runtime

_NO_TEXT = "must be a string or token ids"


class Asked(NamedTuple):
    """What embedding and reranking have in common."""

    items: Any
    label: str  # what errors call the items
    truncate: bool
    return_errors: bool  # an item that is refused gets a `Failure`, and the others go on


class Retriever:
    """`readout` is a language model's. An encoder's is on its engine's thread."""

    def __init__(self, recipe: Recipe, inputs: Inputs, room: Room, readout: Readout | None) -> None:
        self.recipe, self.room = recipe, room
        self._inputs, self._readout = inputs, readout

    def embedding(
        self, runtime: "Runtime", asked: Asked, dimensions: int | None, prompt_name: str | None
    ) -> RequestHandle:
        size, normalized = self.recipe.embedding_size, self.recipe.normalized
        if dimensions is not None:
            dimensions = whole(1, size).check("dimensions", dimensions)
        prompt = self._prompt(prompt_name)
        unpooled = self._inputs.prompt_tokens(prompt)

        def make(start: TextStart, name: str) -> Input:
            if start.text is None and prompt_name is not None:
                message = f"prompt_name needs texts that are strings, but {name} is token ids"
                raise setting_error("prompt_name", message)
            return self._inputs.single(start, prompt, unpooled, name, asked.truncate)

        def deliver(post: Post, tokens: int, truncated: bool, result: Any) -> None:
            if isinstance(result, ForerunError):
                return post([Failure(result)], True)
            if dimensions not in (None, size):
                result = shortened(result, dimensions, normalized)
            return post([Embedded(result, tokens, truncated)], True)

        return self._request(runtime, asked, prompt, make, deliver)

    def reranking(self, runtime: "Runtime", query: Any, asked: Asked) -> RequestHandle:
        prompt, truncate = self.recipe.default_prompt, SWITCH.check("truncate", asked.truncate)
        given = self._checked(runtime, query, "query")
        (first,) = self._inputs.starts([given], prompt, truncate=truncate)

        def make(start: TextStart, name: str) -> Input:
            return self._inputs.pair(first, start, prompt, name, truncate)

        def deliver(post: Post, tokens: int, truncated: bool, result: Any) -> None:
            failed = isinstance(result, ForerunError)
            post([Failure(result) if failed else Ranked(result, tokens, truncated)], True)

        return self._request(runtime, asked, "", make, deliver)

    def _request(
        self,
        runtime: "Runtime",
        asked: Asked,
        prompt: str,
        make: Callable[[TextStart, str], Input],
        deliver: Callable[[Post, int, bool, Any], None],
    ) -> RequestHandle:
        truncate = SWITCH.check("truncate", asked.truncate)
        items, refused = self._items(runtime, asked)
        handle, caller = RequestHandle(runtime.engine), object()
        for number, start in enumerate(self._inputs.starts(items, prompt, truncate=truncate)):
            try:
                if number in refused:
                    raise refused[number]
                input = make(start, f"{asked.label}[{number}]")
                runtime.require_own_ids(input.ids)
            except ForerunError as error:
                if not asked.return_errors:
                    raise
                handle.add_ended(Failure(error))
                continue
            facts = handle.next_post(), len(input.ids), input.truncated
            self._add(runtime, handle, input, caller, functools.partial(deliver, *facts))
        return handle

    def _add(
        self,
        runtime: "Runtime",
        handle: RequestHandle,
        input: Input,
        caller: Hashable,
        deliver: Callable[[Any], None],
    ) -> None:
        if not (readout := self._readout):
            handle.add(Encoding(input, len(input.ids), caller, deliver))
            return
        first = len(input.ids) - 1 if self.recipe.pooling == ("lasttoken",) else 0
        text = runtime.shared(input.ids.tolist())
        handle.add(
            PoolingJob(text, first, lambda rows: readout.results([rows], [input])[0], deliver)
        )

    def _items(
        self, runtime: "Runtime", asked: Asked
    ) -> tuple[list[str | list[int]], dict[int, ForerunError]]:
        """A string alone, or a list of ids alone, is one item."""
        given = [asked.items] if isinstance(asked.items, str) else asked.items
        if isinstance(given, bytes | bytearray | Mapping | Set) or not isinstance(given, Iterable):
            message = f"{asked.label} must be a list of strings, not {type(given).__name__}"
            raise setting_error(asked.label, message)
        given = given if isinstance(given, Sequence) else list(given)
        if given and all(isinstance(item, numbers.Integral) for item in given):
            given = [given]
        items, refused = list[str | list[int]](), dict[int, ForerunError]()
        for number, item in enumerate(given):
            if type(item) is not str or not item.isascii():
                try:
                    item = self._checked(runtime, item, f"{asked.label}[{number}]")
                except SettingError as error:
                    if not asked.return_errors:
                        raise setting_error(asked.label, str(error)) from None
                    item, refused[number] = "", error
            items.append(item)
        return items, refused

    def _checked(self, runtime: "Runtime", item: Any, name: str) -> str | list[int]:
        if not isinstance(item, str):
            return runtime.token_ids(item, f"{name} {_NO_TEXT}")
        try:
            item[: most_characters(self.room.tokens)].encode()
        except UnicodeError as error:
            raise SettingError(f"{name} is not valid Unicode ({error}); use UTF-8") from None
        return item

    def _prompt(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is None:
            return self.recipe.default_prompt
        if isinstance(name, str) and name in prompts:
            return prompts[name]
        remedy = "this model's files name none, so put the words before each text yourself"
        if prompts:
            remedy = f"choose one of {', '.join(map(repr, prompts))}"
        raise setting_error("prompt_name", f"there is no prompt named {name!r:.80}; {remedy}")
