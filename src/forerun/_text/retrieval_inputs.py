"""Makes what a model reads of a text to embed, or of a query and a document to rank."""

import functools
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from forerun._cache.prefix_index import common_length
from forerun._errors import ContextLengthError, ModelError, SettingError
from forerun._models.retrieval.recipe import Input, Messages, Recipe
from forerun._text.room import Room
from forerun._text.template import render
from forerun._text.text_starts import TextStart, most_characters, text_starts
from forerun._text.vocabulary import Vocabulary, wrapping

_PAIR_ROLES = ("query", "document")


class _PairLayout(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # the second text's tokens are of another type


class Inputs:
    """Each method that takes a `name` calls its input that in an error."""

    def __init__(self, vocabulary: Vocabulary, recipe: Recipe, room: Room) -> None:
        if recipe.lower_case:
            vocabulary = _in_lower_case(vocabulary)
        self._vocabulary, self._recipe, self._room = vocabulary, recipe, room
        self._before, self._after = wrapping(vocabulary.tokenizer)
        self._messages = recipe.messages
        chat = vocabulary.templates.get("default", "")
        if recipe.use == "rerank" and not recipe.bidirectional:
            # A template for chats may have been kept beside the weights, and knows of no pairs.
            if all(re.search(rf"['\"]{role}['\"]", chat) for role in _PAIR_ROLES):
                self._messages = recipe.messages or Messages({})
            elif recipe.pair_template:
                self._messages = None
        self._is_rendered = bool(self._messages or recipe.pair_template)

    def starts(
        self, items: Sequence[str | list[int]], prompt: str, *, truncate: bool
    ) -> Iterator[TextStart]:
        texts, prefix = [item for item in items if isinstance(item, str)], prompt
        if self._is_rendered:
            prefix = ""
        tokenizer, tokens = self._vocabulary.tokenizer, self._room.tokens
        read = text_starts(tokenizer, texts, prefix, tokens, count=not truncate)
        return (next(read) if isinstance(item, str) else TextStart(item, None) for item in items)

    def prompt_tokens(self, prompt: str) -> int:
        """How many of an input's first tokens are left out of the pooling."""
        if self._recipe.pools_prompt or self._is_rendered or not prompt:
            return 0
        return len(self._before) + len(self._vocabulary.encode(prompt, False))

    def single(
        self, start: TextStart, prompt: str, unpooled: int, name: str, truncate: bool
    ) -> Input:
        ids, before, after = start.ids, self._before, self._after
        if start.text is None:  # ids are read as they are, and a cut keeps their own ending
            after = after if after and ids[-len(after) :] == after else []
            ids, before, unpooled = ids[: len(ids) - len(after)], [], 0
        elif self._is_rendered:
            write = functools.partial(self._rendered, prompt, ("user",))
            return self._from_template(write, start.text, start.whole, name, truncate)
        room = self._room.tokens - len(before) - len(after)
        if is_cut := len(ids) > room or not start.whole:
            if not truncate or room < 1:
                raise self._refusal(
                    name, len(before) + len(ids) + len(after), start.whole, truncate
                )
            ids = ids[:room]
        if not (ids := before + ids + after):
            raise SettingError(f"{name} is empty, so this model has no token to embed")
        return Input(array("i", ids), is_cut, unpooled)

    def pair(
        self, query: TextStart, document: TextStart, prompt: str, name: str, truncate: bool
    ) -> Input:
        whole, name = query.whole and document.whole, f"the query with {name}"
        if self._is_rendered:
            asked = self._text(query)
            if truncate:
                frame = len(self._rendered(prompt, _PAIR_ROLES, "", ""))
                kept, _ = _shares(len(query.ids), len(document.ids), self._room.tokens - frame)
                if 0 < kept < len(query.ids):
                    asked, whole = self._vocabulary.decode(query.ids[:kept]), False
            write = functools.partial(self._rendered, prompt, _PAIR_ROLES, asked)
            return self._from_template(write, self._text(document), whole, name, truncate)
        before, between, after, has_types = self._pair_layout
        first, second, frame = query.ids, document.ids, len(before) + len(between) + len(after)
        room = self._room.tokens - frame
        if is_cut := len(first) + len(second) > room or not whole:
            if not truncate or room < 2:
                raise self._refusal(name, frame + len(first) + len(second), whole, truncate)
            one, other = _shares(len(first), len(second), room)
            first, second = first[:one], second[:other]
        head = before + first + between
        return Input(array("i", head + second + after), is_cut, 0, len(head) if has_types else None)

    def _text(self, start: TextStart) -> str:
        return self._vocabulary.decode(start.ids) if start.text is None else start.text

    def _from_template(
        self, write: Callable[[str], list[int]], text: str, whole: bool, name: str, truncate: bool
    ) -> Input:
        """Only the text is cut: what the template puts after it asks for the result."""
        ids, most = write(text), self._room.tokens
        if whole and len(ids) <= most:
            return Input(array("i", ids))
        one, other = write("a"), write("1")
        if not truncate or len(one) > most:
            raise self._refusal(name, len(ids), whole, truncate)
        tail = len(ids) - common_length(one[::-1], other[::-1])
        return Input(array("i", ids[: min(tail, most - len(ids) + tail)] + ids[tail:]), True)

    def _rendered(self, prompt: str, roles: Sequence[str], *texts: str) -> list[int]:
        """Control markers in the texts stay text."""
        vocabulary, form = self._vocabulary, self._messages
        contents = dict(zip(roles, vocabulary.escaped(texts), strict=True))
        if not form:
            template = self._recipe.pair_template or ""
            return vocabulary.encode_rendered(
                re.sub(r"\{(query|document)\}", lambda field: contents[field[1]], template)
            )
        if "default" not in vocabulary.templates:
            raise ModelError("the model's files call for a chat template, but it has none")
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if form.structured else text}
            for role, text in (({"system": prompt} if prompt else {}) | contents).items()
        ]
        variables = {**vocabulary.named_tokens, "add_generation_prompt": False, **form.variables}
        text = render(vocabulary.templates["default"], variables | {"messages": messages})
        return vocabulary.encode_rendered(text)

    @functools.cached_property
    def _pair_layout(self) -> _PairLayout:
        encoding = self._vocabulary.tokenizer.encode("a", "a")
        parts: list[list[int]] = [[], [], []]
        has_types, text = False, -1
        for id, own, type in zip(
            encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True
        ):
            if own is None:
                parts[text + 1].append(id)
            else:
                text, has_types = own, bool(type)
        return _PairLayout(parts[0], parts[1], parts[2], has_types)

    def _refusal(self, name: str, tokens: int, whole: bool, truncate: bool) -> ContextLengthError:
        """With `truncate`, not even a cut would leave room for any of the text."""
        room, size = self._room, f"{tokens} tokens"
        if not whole:
            is_blank, tokens = tokens <= room.tokens, room.tokens + 1
            counted = f"{most_characters(room.tokens)} characters"
            size = "more than " + (counted if is_blank else f"{room.tokens} tokens")
        remedies = ", or ".join(filter(None, ["shorten it", "set truncate to cut it", room.remedy]))
        if truncate:
            remedies = ", so ".join(filter(None, ["a cut would leave none of it", room.remedy]))
        message = f"{name} has {size} and {room.limit}; {remedies}"
        return ContextLengthError(message, tokens, room.tokens)


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep when the longer is cut first."""
    shorter = min(first, second, max(room, 0) // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _in_lower_case(own: Vocabulary) -> Vocabulary:
    """A copy, since a model that also generates has to keep its case for that."""
    tokenizer = Tokenizer.from_str(own.tokenizer.to_str())
    later = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    return Vocabulary(tokenizer, own.named_tokens, own.end_tokens, own.templates)
