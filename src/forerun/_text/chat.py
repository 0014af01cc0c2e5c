"""From OpenAI-style messages to the ids of a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from forerun._cache.prompt import PlacedPicture
from forerun._errors import ModelError, SettingError
from forerun._settings.generation import KEYWORDS
from forerun._settings.structure import TOOLS
from forerun._text.allowance import Exhausted
from forerun._text.call_formats import CallFormat
from forerun._text.chat_pictures import ChatPictures
from forerun._text.efforts import effort_variables
from forerun._text.history import adapted
from forerun._text.kept_thoughts import PRESERVE_THINKING, keeping_thoughts
from forerun._text.messages import Message, checked_chat, joined
from forerun._text.picture_marks import PictureMarks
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


Ending = Literal["new turn", "continued", "closed"]  # what follows the last message's text


class Rendering(NamedTuple):
    """A checked chat, in which markers are harmless, and all else that its text is made from.

    So the tags that Forerun adds from here on are control tokens, and nothing of the caller's is.
    """

    vocabulary: Vocabulary
    source: str
    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]
    ending: Ending
    may_think: bool
    pictures: ChatPictures | None

    def text(self, messages: list[Message], ending: Ending) -> str:
        """Of other messages, under the same settings."""
        return self.expanded(self.rendered(messages, ending, None)[0])

    def expanded(self, text: str) -> str:
        """With pictures' tokens in place of their marks."""
        if not self.pictures:
            return text
        return self.pictures.expanded(
            text, probe_of(self.source, self.vocabulary.named_tokens, False)
        )

    def rendered(
        self, messages: list[Message], ending: Ending, check: Callable[[str], object] | None
    ) -> tuple[str, Thinking]:
        given = self.vocabulary, self.source, self.tools, self.variables
        render = _Renderer(*given, self.pictures, check).render
        format = self.vocabulary.thought_format
        if ending == "closed":
            return render(messages, False), "no"
        if ending == "continued":
            return continued(messages, render, format, self.may_think)
        return new_turn(render(messages, True), format, self.may_think)


class ChatPrompt(NamedTuple):
    ids: list[int]
    thinking: Thinking  # at the prompt's end
    unread: list[str]  # the given keywords that the template never reads
    text: str  # with placeholders for the markers in the chat's own text
    rendering: Rendering
    pictures: Sequence[PlacedPicture] = ()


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
    """With `room`, a chat that is far too long for it is refused before it is tokenized."""
    from forerun._text.template import unread  # Jinja is slow to import

    checked = checked_chat(messages, marks := PictureMarks(), room, tools)
    pictures = ChatPictures(marks, vocabulary, room) if marks.parts else None
    if vocabulary.vision:
        _refuse_pictures_beside_content(checked)
    if vocabulary.default_system and checked[0]["role"] not in ("system", "developer"):
        checked = [{"role": "system", "content": vocabulary.default_system}, *checked]
    variables = KEYWORDS.check("chat_template_kwargs", keywords)
    offered = [] if tools is None else TOOLS.check("tools", tools)
    source = chat_template(vocabulary, with_tools=bool(offered))
    if variables.get(PRESERVE_THINKING):
        source = keeping_thoughts(source)
    if effort is not None:
        probe = probe_of(source, vocabulary.named_tokens, False)
        variables = effort_variables(effort, probe, variables) | variables
    checked, offered, variables = vocabulary.escaped((checked, offered, variables), room)
    ending: Ending = "continued" if continue_final else "new turn"
    rendering = Rendering(
        vocabulary, source, checked, offered, variables, ending, effort != "none", pictures
    )

    def check(start: str) -> None:
        # A marker that is still to come may take the white space before it.
        vocabulary.resolved((pictures.without(start) if pictures else start).rstrip(), room)

    # With tools, or a message to go on with, a rendering may be given up for another.
    is_watched = room and len(checked) > _MANY_MESSAGES and not (offered or continue_final)
    marked, thinking = rendering.rendered(checked, ending, check if is_watched else None)
    text = rendering.expanded(marked)
    ids = vocabulary.encode_rendered(text, room)
    placed = pictures.placed(marked, ids) if pictures else ()
    return ChatPrompt(ids, thinking, unread(source, keywords), text, rendering, placed)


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
    return chat_prompt(
        vocabulary,
        messages,
        tools,
        keywords,
        continue_final=continue_final,
        effort=effort,
        room=room,
    ).ids


def with_instruction(messages: Mappings, text: str, room: Room | None = None) -> list[Message]:
    """Adds text to the first system message, making one if the chat has none."""
    chat = _instructed(checked_chat(messages, marks := PictureMarks(), room), text)
    for message in chat if marks.parts else ():
        if marks.numbers(message["content"]):
            message["content"] = marks.as_parts(message["content"], marks.parts.__getitem__)
    return chat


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


class _Renderer(NamedTuple):
    vocabulary: Vocabulary
    source: str
    tools: list[Tool]
    variables: dict[str, Any]
    pictures: ChatPictures | None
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
        variables = {**fixed, **self.vocabulary.named_tokens, **self.variables, "tools": listed}
        check = self.check
        watch = (lambda start: check(splices.fill(start))) if check else None

        def text(chat: list[Message]) -> str:
            given = variables | {"messages": probe.in_its_form(chat)}
            return splices.fill(render(self.source, given, watch))

        chat = adapted(messages, probe, format, splices)
        return self.pictures.render(chat, probe, text) if self.pictures else text(chat)

    def _probe(self, with_tools: bool) -> TemplateProbe:
        return probe_of(self.source, self.vocabulary.named_tokens, with_tools)


def _refuse_pictures_beside_content(messages: list[Message]) -> None:
    """Ollama's place for them, which no template reads."""
    if any(message.get("images") and message["role"] == "user" for message in messages):
        raise SettingError(
            'a picture goes in a message\'s content, not in "images"; give it as a part of the '
            "type image_url or image"
        )


def _instructed(messages: list[Message], text: str) -> list[Message]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *others]
    return [{"role": "system", "content": text}, *messages]
