"""Where later prompts are likely to part from a chat's prompt, so that a cache can prepare.

Templates mark no such places. So each likely change is made to the chat, and the two texts are
compared. A long chat is not rendered again for that, only its start or its last turns.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

from forerun._errors import ForerunError
from forerun._text.chat import ChatPrompt, Ending
from forerun._text.messages import Message

Change = Callable[[list[Message]], tuple[list[Message], Ending]]

_NEAR = 8  # tokens; reading these again costs less than keeping a second state
_OTHER = "\u2063"  # an invisible separator: no real text starts with it, and none is trimmed
_BLOCK = 2**12  # characters


def turn_starts(prompt: ChatPrompt) -> list[int]:
    """How many of the prompt's tokens each likely later prompt starts with, in rising order.

    Those are a new chat with the same system text and tools, an edit of the last question or of a
    final result, and the next turn, for which the template may drop thoughts.
    """
    vocabulary = prompt.rendering.vocabulary
    # A picture's rows may have been given another token than the text spells.
    ids = vocabulary.encode_rendered(prompt.text) if prompt.pictures else prompt.ids
    starts: list[int] = []
    for start in sorted(vocabulary.tokens_before(prompt.text, ids, {*_partings(prompt)})):
        if (starts[-1] + _NEAR if starts else 0) < start < len(prompt.ids):
            starts.append(start)
    return starts


def _partings(prompt: ChatPrompt) -> Iterator[int]:
    """As offsets in the prompt's text."""
    rendering = prompt.rendering
    messages, ending = rendering.messages, rendering.ending
    questions = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
    opening, after = messages[: questions[0]], questions[-1] + 1
    with contextlib.suppress(ForerunError):  # the template may refuse any of these chats
        yield _common_length(prompt.text, rendering.text([*opening, _said("user")], "new turn"))

    def asked(chat: list[Message]) -> list[Message]:
        return chat[: len(chat) - (len(messages) - after)]

    # The third is where the first answer to the last question was asked for. It stays the same
    # through all steps of an agent's turn.
    answer = [_said("assistant")] * (ending == "new turn")
    changes: list[Change] = [
        lambda chat: ([*chat, *answer, _said("user")], "new turn"),
        lambda chat: (_edited(asked(chat)), "new turn"),
        lambda chat: (asked(chat), "closed"),
    ]
    # Some templates keep the thought of the latest answer, so the turn before counts too.
    yield from _from_end(prompt, opening + messages[questions[-2:][0] :], changes)
    if after < len(messages):
        changes = [lambda chat: (chat, "closed")] * (ending == "new turn")
        if ending == "continued" or messages[-1]["role"] == "tool":
            changes.append(lambda chat: (_edited(chat), ending))
        if messages[-1]["role"] == "system":
            changes.append(lambda chat: (_without_reminders(chat), ending))
        others = (at for at in range(after, len(messages)) if messages[at]["role"] != "tool")
        step = messages[max(others, default=after) :]
        yield from _from_end(prompt, [*opening, messages[after - 1], *step], changes)


def _from_end(prompt: ChatPrompt, short: list[Message], changes: list[Change]) -> Iterator[int]:
    """Makes each change in a shorter chat, unless that ends otherwise than the whole one."""
    whole, text = prompt.rendering, ""
    brief = whole._replace(tools=whole.tools[:1])
    if len(short) < len(whole.messages) or len(whole.tools) > len(short):
        with contextlib.suppress(ForerunError):
            text = brief.text(short, whole.ending)
    for change in changes:
        with contextlib.suppress(ForerunError):
            rest = text and text[_common_length(text, brief.text(*change(short))) :]
            if text and prompt.text.endswith(rest):
                yield len(prompt.text) - len(rest)
            else:
                yield _common_length(prompt.text, whole.text(*change(whole.messages)))


def _edited(chat: list[Message]) -> list[Message]:
    return [*chat[:-1], chat[-1] | {"content": _OTHER}]


def _without_reminders(chat: list[Message]) -> list[Message]:
    """An agent may show a last system message once, and leave it out from then on."""
    kept = (at for at, message in enumerate(chat) if message["role"] != "system")
    return chat[: max(kept, default=0) + 1]


def _said(role: str) -> Message:
    return {"role": role, "content": _OTHER}


def _common_length(one: str, other: str) -> int:
    blocks = range(0, len(one), _BLOCK)
    at = next((at for at in blocks if one[at : at + _BLOCK] != other[at : at + _BLOCK]), len(one))
    return at + len(os.path.commonprefix([one[at : at + _BLOCK], other[at : at + _BLOCK]]))  # noqa: RUF071
