"""From OpenAI-style messages to the ids of a prompt."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from forerun._cache.prefix_index import common_length
from forerun._errors import ForerunError, ModelError, SettingError
from forerun._settings.generation import KEYWORDS
from forerun._settings.structure import TOOLS
from forerun._text.allowance import Exhausted
from forerun._text.call_formats import CallFormat
from forerun._text.efforts import effort_variables
from forerun._text.history import adapted
from forerun._text.messages import Message, checked_chat, joined
from forerun._text.prompt_ends import continued, new_turn
from forerun._text.room import Room
from forerun._text.splices import Splices
from forerun._text.template_probe import TemplateProbe, probe_of
from forerun._text.thought_formats import Thinking
from forerun._text.tool_prompts import (
    Tool,
    describe_tools,
    repaired_tools,
    with_parameters_shown,
    with_references_shown,
)
from forerun._text.vocabulary import Vocabulary

Mappings = Sequence[Mapping[str, Any]]

_MANY_MESSAGES = 2**10  # take longer to render than their text takes to check


class ChatPrompt(NamedTuple):
    ids: list[int]
    thinking: Thinking  # at the prompt's end
    unread: list[str]  # the given keywords that the template never reads


def chat_prompt(
    vocabulary: Vocabulary,
    messages: Mappings,
    tools: Mappings | None,
    keywords: Mapping[str, Any],
    *,
    continue_final: bool = False,
    effort: str | None = None,
    room: Room | None = None,
) -> ChatPrompt:
    from forerun._text.template import unread  # Jinja is slow to import

    ids, thinking = _encoded(vocabulary, messages, tools, keywords, continue_final, effort, room)
    source = chat_template(vocabulary, with_tools=bool(tools))
    return ChatPrompt(ids, thinking, unread(source, keywords))


def encode_chat(
    vocabulary: Vocabulary,
    messages: Mappings,
    tools: Mappings | None,
    keywords: Mapping[str, Any],
    *,
    continue_final: bool = False,
    effort: str | None = None,
    room: Room | None = None,
) -> list[int]:
    return _encoded(vocabulary, messages, tools, keywords, continue_final, effort, room)[0]


def turn_starts(
    vocabulary: Vocabulary,
    messages: Mappings,
    tools: Mappings | None,
    keywords: Mapping[str, Any],
    ids: list[int],
    *,
    continue_final: bool = False,
    effort: str | None = None,
    room: Room | None = None,
) -> list[int]:
    """Where the first user message, the last one, and a final tool result begin in `ids`.

    A new chat with the same system text parts from this one at the first, and an edit at the
    others. So does a continued message, which may be given again with other text. Templates mark
    no such place, so the chat is encoded again with other content there.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    starts, last = [], len(messages) - 1
    ends = [last] if continue_final or messages[-1]["role"] in ("tool", "function") else []
    for index in {*turns[:1], *turns[-1:], *ends}:
        other = [*messages[:index], {**messages[index], "content": "?"}]
        goes_on = continue_final and index == last
        with contextlib.suppress(ForerunError):  # the template may refuse the shorter chat
            theirs, _ = _encoded(vocabulary, other, tools, keywords, goes_on, effort, room)
            starts.append(common_length(ids, theirs))
    return starts


def with_instruction(messages: Mappings, text: str, room: Room | None = None) -> list[Message]:
    """Adds text to the first system message, making one if the chat has none."""
    return _instructed(checked_chat(messages, room), text)


def chat_template(vocabulary: Vocabulary, *, with_tools: bool) -> str:
    templates = vocabulary.templates
    source = (with_tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise ModelError("the model has no chat template; give a plain prompt (--raw) instead")
    return source


def call_format(vocabulary: Vocabulary) -> CallFormat:
    """The model's own format, or Hermes if it has none that is known."""
    source = chat_template(vocabulary, with_tools=True)
    return probe_of(source, vocabulary.named_tokens, True).call_format(vocabulary.added_tokens)


def _encoded(
    vocabulary: Vocabulary,
    messages: Mappings,
    tools: Mappings | None,
    keywords: Mapping[str, Any],
    continue_final: bool,
    effort: str | None,
    room: Room | None,
) -> tuple[list[int], Thinking]:
    """With `room`, a chat that is far too long for it is refused before it is tokenized."""
    checked = checked_chat(messages, room, tools)
    keywords = KEYWORDS.check("chat_template_kwargs", keywords)
    offered = [] if tools is None else TOOLS.check("tools", tools)
    source = chat_template(vocabulary, with_tools=bool(offered))
    if effort is not None:
        probe = probe_of(source, vocabulary.named_tokens, False)
        keywords = effort_variables(effort, probe, keywords) | keywords
    thinking: Thinking = "no"

    # All that is added in here comes after markers in the data have been made harmless, so the
    # tags that Forerun writes are control tokens and nothing of the caller's is.
    def text(
        data: tuple[list[Message], list[Tool], dict[str, Any]], check: Callable[[str], object]
    ) -> str:
        nonlocal thinking
        chat, tools, variables = data
        # With tools, or a message to go on with, a rendering may be given up for another.
        is_watched = room and len(chat) > _MANY_MESSAGES and not (tools or continue_final)
        render = _Renderer(
            vocabulary, source, tools, variables, check if is_watched else None
        ).render
        format, may_think = vocabulary.thought_format, effort != "none"
        if continue_final:
            prompt, thinking = continued(chat, render, format, may_think)
        else:
            prompt, thinking = new_turn(render(chat, True), format, may_think)
        return prompt

    return vocabulary.encode_rendered(text, (checked, offered, keywords), room), thinking


class _Renderer(NamedTuple):
    vocabulary: Vocabulary
    source: str
    tools: list[Tool]
    variables: dict[str, Any]
    check: Callable[[str], object] | None  # of the start of the text, while it is rendered

    def render(self, messages: list[Message], opens_turn: bool) -> str:
        probe = self._probe(bool(self.tools))
        is_listed = self.tools and probe.lists_tools
        listed = with_references_shown(self.tools, probe) if is_listed else None
        try:
            return self._render(messages, listed, opens_turn)
        except Exhausted:
            raise
        except SettingError:  # only now is it worth finding out whether the tools are at fault
            others = (listed and repaired_tools(listed, probe)) or probe.no_tools
            if others == listed:
                raise
        return self._render(messages, others, opens_turn)

    def _render(self, messages: list[Message], listed: list[Tool] | None, opens_turn: bool) -> str:
        from forerun._text.template import render  # Jinja is slow to import

        probe, splices = self._probe(bool(listed)), Splices()
        if listed:
            listed = with_parameters_shown(listed, probe, splices)
        elif self.tools:
            description = describe_tools(self.tools, call_format(self.vocabulary))
            messages = _instructed(messages, description)
        has_exchanges = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        format = call_format(self.vocabulary) if has_exchanges else None
        fixed = {"add_generation_prompt": opens_turn, "documents": None}
        chat = {"messages": adapted(messages, probe, format, splices), "tools": listed}
        variables = {**fixed, **self.vocabulary.named_tokens, **self.variables, **chat}
        check = self.check
        watch = (lambda start: check(splices.fill(start))) if check else None
        return splices.fill(render(self.source, variables, watch))

    def _probe(self, with_tools: bool) -> TemplateProbe:
        return probe_of(self.source, self.vocabulary.named_tokens, with_tools)


def _instructed(messages: list[Message], text: str) -> list[Message]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *others]
    return [{"role": "system", "content": text}, *messages]
