"""What a request asks for, as messages and settings."""

from typing import NamedTuple

from forerun._server.anthropic.content import Chat
from forerun._server.anthropic.schemas import AnthropicChat
from forerun._server.anthropic.tools import tool_settings
from forerun._server.errors import ApiError
from forerun._server.fields import Object, ThoughtFields, declared_settings
from forerun._server.notes import Notes
from forerun._server.served import ServedModel
from forerun._server.thoughts import keep_earlier_thoughts, thinking_effort

_HOSTED = ("container", "mcp_servers", "diagnostics", "resumption")


class Asked(NamedTuple):
    messages: list[Object]
    settings: Object
    notes: Notes


def asked_by(body: AnthropicChat, model: ServedModel) -> Asked:
    notes = Notes()
    chat = Chat(body, notes)
    if not chat.messages:
        raise ApiError("messages has no text; give at least one message with content")
    given = body.sampling() | declared_settings(body, ThoughtFields)
    given |= tool_settings(body, chat.tool_changes, notes)
    given |= _thinking(body, chat.effort, model, notes)
    if body.stop_sequences is not None:
        others = [body.stop] if isinstance(body.stop, str) else body.stop or []
        given["stop"] = [*body.stop_sequences, *others]
    formats = (body.output_config and body.output_config.format, body.output_format)
    for format in formats:
        if format and given.setdefault("json_schema", format.schema_) != format.schema_:
            raise ApiError("give one of output_config.format, output_format and json_schema")
    last = chat.messages[-1]
    given["continue_final_message"] = last["role"] == "assistant" and "tool_calls" not in last
    for name in _HOSTED:
        if getattr(body, name):
            notes.add(f"{name} needs Anthropic's servers, and has no effect")
    if (keeps := _keeps_thoughts(body, notes)) is None and chat.is_claude_codes:
        keep_earlier_thoughts(model, given, None)  # or each question has a whole turn read again
    elif keeps:
        keep_earlier_thoughts(model, given, notes)
    return Asked(chat.messages, given, notes)


def _keeps_thoughts(body: AnthropicChat, notes: Notes) -> bool | None:
    """Whether all earlier turns should keep their thoughts. None if the request does not say."""
    keeps = None
    for edit in (body.context_management and body.context_management.edits) or ():
        kind = str(edit.get("type"))[:60]
        if is_about_thoughts := "clear_thinking" in kind:
            keeps = edit.get("keep") in ("all", {"type": "all"})
        if not (is_about_thoughts and keeps):
            notes.add(f"in context_management, the edit {kind!r} has no effect")
    return keeps


def _thinking(body: AnthropicChat, effort: str | None, model: ServedModel, notes: Notes) -> Object:
    """With neither `thinking` nor an effort, the model thinks as it does on any other route."""
    effort = effort or (body.output_config.effort if body.output_config else None)
    thinking = body.thinking
    if thinking is None:
        return {"reasoning_effort": effort}
    if thinking.type == "disabled":
        if effort:
            notes.add("effort has no effect while thinking is disabled")
        return {"reasoning_effort": "none"}
    if thinking.type == "between_tools":
        notes.add('thinking "between_tools" counts as "adaptive"')
    budgets = [n for n in (thinking.budget_tokens, body.max_reasoning_tokens) if n is not None]
    return {
        "reasoning_effort": effort or thinking_effort(model, None),
        "max_reasoning_tokens": min(budgets, default=None),
    }
