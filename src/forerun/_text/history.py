"""Adapts a chat, as little as possible, so that a template renders all of it.

A message's form depends on what precedes it and not on what follows, so that earlier turns keep
their tokens as a chat grows. The exceptions are where the template itself looks ahead, as when it
would drop the text beside a call once an answer follows.
"""

import re

from forerun._text.call_formats import CallFormat
from forerun._text.exchanges import adapted_exchanges
from forerun._text.messages import THOUGHT_KEYS, Message, joined, thought_of
from forerun._text.splices import Splices
from forerun._text.template_probe import LETTERS, TemplateProbe
from forerun._text.thought_formats import THINK
from forerun._text.tool_prompts import RESULT_TAG, wrapped_results

_LONGEST_SHAPE = 10  # letters; it bounds the size of a probe, whatever the size of the chat


def adapted(
    messages: list[Message], probe: TemplateProbe, format: CallFormat | None, splices: Splices
) -> list[Message]:
    """Takes checked messages. `format` is the model's, and is needed only if there are calls."""
    messages = _with_tags_as_text(messages, splices)
    if format:
        messages = adapted_exchanges(messages, probe, format, splices)
    if not _is_plain(messages, probe) and probe.renders("u"):
        messages = _in_accepted_order(messages, probe, splices)
    return [_with_accepted_content(message, probe, splices) for message in messages]


def _with_tags_as_text(messages: list[Message], splices: Splices) -> list[Message]:
    """Hides the tags at which templates cut an answer, or take the only question for a result."""
    changed, has_question = [], False
    for message in messages:
        text = message["content"]
        if message["role"] == "assistant" and THINK.closing in text:
            first, *others = text.split(THINK.closing)
            if first.lstrip().startswith(THINK.opening):  # this one is a thought
                first += THINK.closing + others.pop(0)
            text = first + "".join(splices.here(THINK.closing) + other for other in others)
        elif message["role"] == "user":
            if not has_question and text.lstrip().startswith(RESULT_TAG):
                text = splices.here("") + text
            has_question = True
        changed.append(message | {"content": text})
    return changed


def _letter(message: Message) -> str:
    return "c" if "tool_calls" in message else LETTERS.get(message["role"], "?")


def _is_plain(messages: list[Message], probe: TemplateProbe) -> bool:
    shape = "".join(map(_letter, messages))
    turns = shape.removeprefix("s")
    return turns == "ua" * (len(turns) // 2) + "u" and (turns == shape or probe.renders("su"))


def _in_accepted_order(
    messages: list[Message], probe: TemplateProbe, splices: Splices
) -> list[Message]:
    turns = _Turns(probe, splices)
    for message in messages:
        turns.add(message)
    chat, shape = turns.messages(), turns.shape
    if not shape or probe.renders(shape):
        return chat
    if "u" not in shape:  # the template needs a question, or a place for the system text or tools
        at = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
        question = {"role": "user", "content": splices.here("")}
        return _in_accepted_order([*messages[:at], question, *messages[at:]], probe, splices)
    if shape[0] == "s" and probe.renders(shape[1:]):
        # The template puts the system text in the last question, but only while that ends the chat.
        system, *chat = chat
        at = max(at for at, message in enumerate(chat) if message["role"] == "user")
        chat[at] = chat[at] | {"content": joined(system["content"], chat[at]["content"])}
    return chat


class _Turns:
    """Places each message in the first way that the template accepts after the earlier ones."""

    def __init__(self, probe: TemplateProbe, splices: Splices) -> None:
        self._probe = probe
        self._splices = splices
        self._turns: list[list[Message]] = []  # each becomes one message
        self._awaits_user = False  # the only turn so far is system text in a user's role
        self.shape = ""  # of the turns, shortened

    def add(self, message: Message) -> None:
        letter = _letter(message)
        repeats = bool(self._turns) and _letter(self._turns[-1][0]) == letter
        awaited = self._awaits_user and letter in "su"
        self._awaits_user = awaited and letter == "s"
        if awaited:
            self._turns[-1].append(message)
        elif letter == "?":  # a role of the template's own
            self._turns.append([message])
        elif self._accepts(letter):
            self._begin(message)
        elif repeats and letter in "sua":
            self._turns[-1].append(message)
        elif letter == "s":
            is_first = not self._turns
            self.add(message | {"role": "user"})
            self._awaits_user = is_first
        elif letter == "t":
            self.add(wrapped_results([message]))
        else:
            role = "assistant" if letter == "u" else "user"
            if self._accepts(LETTERS[role] + letter):
                self._begin({"role": role, "content": self._splices.here("")})
            self._begin(message)

    def messages(self) -> list[Message]:
        return [turn[0] if len(turn) == 1 else _merged(turn) for turn in self._turns]

    def _accepts(self, letters: str) -> bool:
        """Some templates accept a chat only once a question ends it."""
        return any(self._probe.renders(self.shape + letters + end) for end in ("", "u", "au"))

    def _begin(self, message: Message) -> None:
        self._turns.append([message])
        self.shape = _shortened(self.shape + _letter(message))


def _shortened(shape: str) -> str:
    """A shape after which a template accepts the same: repeats and the distant past are cut."""
    system, rest = ("s", shape[1:]) if shape[0] == "s" else ("", shape)
    rest = re.sub(r"(.+)\1$", r"\1", rest)
    if len(rest) > _LONGEST_SHAPE:
        question = rest.find("u", 1)
        rest = rest[question:] if question > 0 else rest[0] + rest[2:]
    return system + rest


def _merged(turn: list[Message]) -> Message:
    merged = turn[0] | {"content": joined(*(message["content"] for message in turn))}
    if thought := joined(*map(thought_of, turn)):
        merged |= dict.fromkeys(THOUGHT_KEYS, thought)
    return merged


def _with_accepted_content(message: Message, probe: TemplateProbe, splices: Splices) -> Message:
    if message["role"] != "assistant":
        return message
    text = message["content"]
    if (thought := thought_of(message)) and probe.takes_thoughts_as_parts:
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        return message | {"content": parts}
    if not text and "tool_calls" not in message and not probe.takes_empty_answers:
        return message | {"content": splices.here("")}
    return message
