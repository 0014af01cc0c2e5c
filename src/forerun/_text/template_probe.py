"""Finds out what a chat template does, by rendering small chats through it.

A chat's shape is a letter for each message: `s`ystem, `u`ser, `a`ssistant, an assistant's `c`alls
and a `t`ool's result. Nothing is rendered before it is asked for, and answers are kept.
"""

import datetime
import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forerun._errors import ForerunError
from forerun._text.call_formats import CALL_FORMATS, GRANITE3, HERMES, PYTHON_CALLS, CallFormat
from forerun._text.dates import strftime
from forerun._text.messages import Message
from forerun._text.patterns import ID, NAME

LETTERS = {"system": "s", "user": "u", "assistant": "a", "tool": "t"}
ID_LENGTH = 9  # the only one that Mistral's templates take

_ROLES = {letter: role for role, letter in LETTERS.items()} | {"c": "assistant"}
_DAY = datetime.datetime(2025, 1, 1)  # renderings are compared, so the time must stand still
_NAME, _DESCRIPTION, _THOUGHT = "probe_name", "probe_description", "probe_thought"
_BEFORE, _AFTER = "probe_before", "probe_after"  # a picture
# For each role, a chat and the message in it that gets a picture.
_PICTURE_SHAPES = {
    "system": ("suau", 0),
    "user": ("u", 0),
    "assistant": ("uau", 1),
    "tool": ("uct", 2),
}
# What gives away the format of a template that lists tools but writes no calls: in the text that
# lists them, or else among the added tokens. The first wins.
_SIGNS = {
    "<|tool_call|>": GRANITE3,
    "<|tool_call_start|>": PYTHON_CALLS,
    "List of tools: ": PYTHON_CALLS,
    "<tool_call>": HERMES,
}


class Calls(NamedTuple):
    """What a message with calls has, beyond one call with an object for its arguments."""

    text: bool = False
    thought: bool = False
    several: bool = False
    raw_arguments: bool = False
    long_ids: bool = False


_ONE_CALL = Calls()


class TemplateProbe:
    def __init__(self, source: str, named_tokens: Mapping[str, str], with_tools: bool) -> None:
        self.source = source
        self._named_tokens = named_tokens
        self._with_tools = with_tools
        self.renders = functools.lru_cache(maxsize=4096)(self._renders)
        self.writes_pictures = functools.lru_cache(maxsize=16)(self._writes_pictures)
        self.around_picture = functools.lru_cache(maxsize=4)(self._around_picture)
        self.under = functools.lru_cache(maxsize=256)(self._under)

    def text(self, messages: list[Message], tools: list[Any] | None, **variables: Any) -> str:
        """The rendering, which is empty if the template fails or refuses."""
        return self._exactly(self.in_its_form(messages), tools, **variables)

    def in_its_form(self, messages: list[Message]) -> list[Message]:
        """With all content as parts, if the template reads nothing else."""
        return list(map(_in_parts, messages)) if self._needs_parts else messages

    def _exactly(self, messages: list[Message], tools: list[Any] | None, **variables: Any) -> str:
        from forerun._text.template import render  # Jinja is slow to import

        fixed = {
            "add_generation_prompt": True,
            "documents": None,
            "strftime_now": functools.partial(strftime, _DAY),
        }
        given = {**self._named_tokens, **fixed, **variables, "messages": messages, "tools": tools}
        try:
            return render(self.source, given)
        except ForerunError:
            return ""

    def takes(self, tools: list[Any] | None) -> bool:
        return bool(self.text(_chat("u")[0], tools))

    @functools.cached_property
    def no_tools(self) -> list[Any] | None:
        """How to say that there are no tools: a template made for them may loop over them."""
        return None if self.takes(None) or not self.takes([]) else []

    @functools.cached_property
    def written_format(self) -> CallFormat | None:
        """The format in which the template writes calls, if that is a known one."""
        text = "".join(self._called.split())
        return next((format for format in CALL_FORMATS if _is_written(format, text)), None)

    @functools.cached_property
    def is_foreign(self) -> bool:
        """Whether the template has calls in a format that cannot be read from a model's output."""
        return not self.written_format and "tool_calls" in self.source

    @functools.cached_property
    def lists_tools(self) -> bool:
        """A template in a foreign format does not count, since it would ask for that format."""
        return not self.is_foreign and _DESCRIPTION in self._listed

    def call_format(self, added_tokens: Collection[str]) -> CallFormat:
        if self.written_format or not self.lists_tools:
            return self.written_format or HERMES
        places = (self._listed, added_tokens)
        return next((f for place in places for sign, f in _SIGNS.items() if sign in place), HERMES)

    @functools.cached_property
    def knows_results(self) -> bool:
        """Not so if the template only prints "tool" as it would print any role."""
        if self.lists_tools or self.is_foreign:
            return self.lists_tools
        return not self._prints_any_role("uat")

    @functools.cached_property
    def takes_results_inline(self) -> bool:
        """Whether results belong in their calls' message, as in Gemma 4's first template."""
        if "tool_responses" not in self.source or not self.written_format:
            return False
        return self._prints_any_role("uct")

    @functools.cached_property
    def hides_ids(self) -> bool:
        """Whether the template writes calls, and none of their ids."""
        return _NAME in self._called and _id(1, 0) not in self._called

    @functools.cached_property
    def shows_ids(self) -> bool:
        """Whether the model can tell by their ids which result answers which call."""
        return self._called.count(_id(1, 0)) > 1

    @functools.cached_property
    def takes_empty_answers(self) -> bool:
        first, answer, last = _chat("uau")[0]
        return bool(self._text([first, answer | {"content": ""}, last]))

    @functools.cached_property
    def takes_thoughts_as_parts(self) -> bool:
        """Whether a thought is rendered only if it is a part of the content."""
        question, answer = _chat("ua")[0]
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": "x"}]
        as_part, as_field = (
            self.text([question, answer | change], self.no_tools, add_generation_prompt=False)
            for change in ({"content": parts}, _thought())
        )
        is_dumped = "'type'" in as_part or '"type"' in as_part
        return _THOUGHT in as_part and not is_dumped and _THOUGHT not in as_field

    @functools.cached_property
    def hides_keyword_parameters(self) -> bool:
        """Whether a parameter that is named like a keyword of JSON Schema is left out."""
        schema = {"type": "string", "description": "probe_parameter"}
        usual, keyword = (
            "probe_parameter" in self.text(_chat("u")[0], _tools({name: schema}))
            for name in ("probe_key", "description")
        )
        return usual and not keyword

    @functools.cached_property
    def hides_references(self) -> bool:
        """Whether a parameter's `$ref` is left out, so that the model cannot know its type."""
        text = self.text(_chat("u")[0], _tools({"probe_key": {"$ref": "#/probe_target"}}))
        return "probe_key" in text and "probe_target" not in text

    def _renders(self, shape: str, calls: Calls = _ONE_CALL) -> bool:
        """Whether all of a chat of this shape is in the prompt, in its order and its roles."""
        chat, marks = _chat(shape, calls)
        text = self._text(chat)
        places = [[text.find(mark) for mark in own] for own in marks]
        if min(map(min, places)) < 0 or (self._with_tools and _DESCRIPTION not in text):
            return False
        if shape[0] == "s":  # where the first system message goes is the template's own choice
            shape, places = shape[1:], places[1:]
        if shape[:1] not in ("", "u") and self._takes_first_for_user:
            return False
        return all(max(one) < min(other) for one, other in itertools.pairwise(places))

    def _writes_pictures(self, role: str, marker: str) -> bool:
        """Whether a picture's part in this role gets one marker, before the later messages."""
        text, later = self._with_picture(role)
        before = text.partition(later)[0] if later else text
        return text.count(marker) == 1 and all(s in before for s in (marker, _BEFORE, _AFTER))

    def _around_picture(self, marker: str) -> tuple[str, str]:
        """What the template writes before and after the marker of a user's picture."""
        between = self._with_picture("user")[0].partition(_BEFORE)[2].partition(_AFTER)[0]
        before, found, after = between.partition(marker)
        return (before, after) if found else ("", "")

    def _with_picture(self, role: str) -> tuple[str, str]:
        """A rendering, and the text of the message after the one with the picture."""
        if role not in _PICTURE_SHAPES:
            return "", ""
        shape, at = _PICTURE_SHAPES[role]
        chat = _chat(shape)[0]
        texts = [{"type": "text", "text": text} for text in (_BEFORE, _AFTER)]
        chat[at] |= {"content": [texts[0], {"type": "image"}, texts[1]]}
        return self._text(chat), "".join(message["content"] for message in chat[at + 1 : at + 2])

    @functools.cached_property
    def _needs_parts(self) -> bool:
        if not re.search(r"""\.type\b|\[['"]type""", self.source):
            return False
        (question,), ((mark,),) = _chat("u")
        forms = (question, _in_parts(question))
        shown = (mark in self._exactly([form], None) for form in forms)
        return not next(shown) and next(shown)

    def _prints_any_role(self, shape: str) -> bool:
        *before, result = chat = _chat(shape)[0]
        any_role = self._text([*before, result | {"role": "probe_role"}])
        return any_role.replace("probe_role", "tool") == self._text(chat)

    def _under(self, *variables: tuple[str, Any]) -> str:
        """The prompt for one question, with these variables set."""
        return self.text(_chat("u")[0], self.no_tools, **dict(variables))

    def _text(self, messages: list[Message]) -> str:
        return self.text(messages, _tools({}) if self._with_tools else self.no_tools)

    @functools.cached_property
    def _takes_first_for_user(self) -> bool:
        def same(one: str, other: str) -> bool:
            return self._text(_chat(one)[0]) == self._text(_chat(other)[0])

        return same("au", "uu") and not same("uau", "uuu")

    @functools.cached_property
    def _listed(self) -> str:
        return self.text(_chat("u")[0], _tools({}))

    @functools.cached_property
    def _called(self) -> str:
        return self.text(_chat("uct")[0], _tools({}))


def probe_of(source: str, named_tokens: Mapping[str, str], with_tools: bool) -> TemplateProbe:
    """`with_tools` says whether the chats that it will be asked about come with tools."""
    return _kept_probe(source, tuple(named_tokens.items()), with_tools)


@functools.lru_cache(maxsize=32)
def _kept_probe(source: str, tokens: tuple[tuple[str, str], ...], tools: bool) -> TemplateProbe:
    return TemplateProbe(source, dict(tokens), tools)


def _chat(shape: str, calls: Calls = _ONE_CALL) -> tuple[list[Message], list[list[str]]]:
    """Messages, and for each letter the marks that its messages should leave in a prompt."""
    chat: list[Message] = []
    marks = []
    ids = [_id(0, 0)]
    for at, letter in enumerate(shape):
        message: Message = {"role": _ROLES[letter], "content": f"probe_{at}_text"}
        own = [message["content"]]
        if letter == "c":
            ids = [_id(at, n) + "x" * calls.long_ids for n in range(1 + calls.several)]
            keys = [f"probe_{at}_key{n}" for n in range(len(ids))]
            message["tool_calls"] = [_call(*pair, calls) for pair in zip(ids, keys, strict=True)]
            message |= ({} if calls.text else {"content": ""}) | (
                _thought() if calls.thought else {}
            )
            own = own * calls.text + keys
        if letter == "t":
            own = [f"probe_{at}_result{n}" for n in range(len(ids))]
            pairs = zip(ids, own, strict=True)
            chat += [message | {"tool_call_id": id, "content": text} for id, text in pairs]
        else:
            chat.append(message)
        marks.append(own)
    return chat, marks


def _in_parts(message: Message) -> Message:
    if not isinstance(text := message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _id(at: int, number: int) -> str:
    return f"id{at}n{number}".ljust(ID_LENGTH, "z")


def _call(id: str, key: str, calls: Calls) -> dict[str, Any]:
    arguments = f'{{"{key}": ' if calls.raw_arguments else {key: 7}
    return {"id": id, "type": "function", "function": {"name": _NAME, "arguments": arguments}}


def _thought() -> Message:
    return {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}


def _tools(properties: dict[str, Any]) -> list[Any]:
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": _NAME, "description": _DESCRIPTION, "parameters": parameters}
    return [{"type": "function", "function": function}]


def _is_written(format: CallFormat, text: str) -> bool:
    """Whether the text, which has no white space, holds the call of the shape "uct"."""
    # With no tag, only the first head is unlike the JSON of other formats.
    tag, heads = ("", format.heads[:1]) if format.untagged_at_start else (format.tag, format.heads)
    arguments = format.notation.write({"probe_1_key0": 7})
    for head, tail in itertools.product(heads, format.tails):
        call = tag + format.lead + head + arguments + tail + format.closing
        if "".join(call.replace(NAME, _NAME).replace(ID, _id(1, 0)).split()) in text:
            return True
    return False
