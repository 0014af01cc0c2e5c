"""How a chat's prompt ends: in a new turn, or inside the last message."""

from collections.abc import Callable

from forerun._errors import SettingError, setting_error
from forerun._text.messages import Message, thought_of
from forerun._text.splices import END
from forerun._text.thought_formats import THINK, Thinking, ThoughtFormat, thinking_after

Render = Callable[[list[Message], bool], str]  # of messages, and whether a new turn is opened
Ending = tuple[str, Thinking]


def new_turn(prompt: str, format: ThoughtFormat | None, may_think: bool) -> Ending:
    format = format or THINK
    thinking = thinking_after(prompt, format)
    if thinking == "begun" and not may_think:
        return prompt + "\n" * prompt.endswith("\n") + format.closing + format.gap, "no"
    return prompt, thinking


def continued(
    messages: list[Message], render: Render, format: ThoughtFormat | None, may_think: bool
) -> Ending:
    *earlier, last = messages
    if last["role"] != "assistant":
        raise _refusal(f"needs an assistant's message last, but the role is {last['role'][:40]!r}")
    if "tool_calls" in last:
        raise _refusal("cannot go on with a message that has tool_calls; add their results instead")
    text, thought = last["content"], thought_of(last)
    earlier = earlier or [{"role": "user", "content": ""}]
    if format and not thought and _is_open_thought(text, format):
        return _before_thought(render(earlier, True), format) + text.lstrip(), "begun"
    if text:
        prompt = _up_to_end(messages, render)
        # A template that drops past thoughts also drops this one, which belongs to the present.
        if not (format and thought) or _has_thought(prompt, thought, format):
            return prompt, "no"
    elif not thought:
        return new_turn(render(earlier, True), format, may_think)
    if not format:
        raise _refusal("cannot go on with a thought, since this model does not think; give content")
    prompt = render(earlier, True)
    line = "\n" * _has_own_line(prompt, format)
    prompt = _before_thought(prompt, format) + format.opening + line + thought
    if not text:
        return prompt, "begun"
    # An optional wrapper stays out, or the model would close it in the new text.
    opening = next(iter(format.answer_openings), "") if all(format.answer_openings) else ""
    return prompt + line + format.closing + format.gap + opening + text, "no"


def _up_to_end(messages: list[Message], render: Render) -> str:
    """White space at either end is kept from the template, which might trim it."""
    *earlier, last = messages
    text = last["content"].rstrip()
    marked = END * text.startswith((" ", "\t")) + text + END
    prompt, found, _ = render([*earlier, last | {"content": marked}], False).rpartition(END)
    if not found:
        raise _refusal("cannot be used: the model's chat template leaves the last message out")
    return prompt.replace(END, "") + str(last["content"][len(text) :])


def _has_thought(prompt: str, thought: str, format: ThoughtFormat) -> bool:
    _, found, after = prompt.rpartition(format.opening)
    return bool(found) and after.lstrip().startswith(thought.strip())


def _is_open_thought(text: str, format: ThoughtFormat) -> bool:
    return text.lstrip().startswith(format.opening) and format.closing not in text


def _before_thought(prompt: str, format: ThoughtFormat) -> str:
    """A new turn's prompt, less any thought that the template has opened or left empty."""
    before, found, after = prompt.rpartition(format.opening)
    return before if found and after.strip() in ("", format.closing) else prompt


def _has_own_line(prompt: str, format: ThoughtFormat) -> bool:
    """Whether a new line follows the opening: as in this prompt, or else as in most such models."""
    if opened := prompt[len(_before_thought(prompt, format)) :]:
        return opened.startswith(format.opening + "\n")
    return format is THINK or format.opening[-1].isalpha()


def _refusal(reason: str) -> SettingError:
    return setting_error("continue_final_message", f"continue_final_message {reason}")
