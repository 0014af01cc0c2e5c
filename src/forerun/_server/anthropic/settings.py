"""What a request asks for, as messages and settings."""

from typing import NamedTuple

from forerun._server.anthropic.content import Chat
from forerun._server.anthropic.notes import Notes
from forerun._server.anthropic.schemas import AnthropicChat
from forerun._server.anthropic.tools import tool_settings
from forerun._server.errors import ApiError
from forerun._server.fields import Object, ThoughtFields, declared_settings
from forerun._server.served import ServedModel
from forerun._text.kept_thoughts import PRESERVE_THINKING, can_keep_thoughts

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
    if _keeps_thoughts(body, model, notes):
        given["chat_template_kwargs"] = {PRESERVE_THINKING: True} | (
            body.chat_template_kwargs or {}
        )
    return Asked(chat.messages, given, notes)


def _keeps_thoughts(body: AnthropicChat, model: ServedModel, notes: Notes) -> bool:
    """Whether the request asks that earlier turns keep their thoughts, and the template can."""
    is_asked = False
    for edit in (body.context_management and body.context_management.edits) or ():
        match edit:
            case {"type": str(kind), "keep": "all" | {"type": "all"}} if "clear_thinking" in kind:
                is_asked = True
            case _:
                kind = str(edit.get("type"))[:60]
                notes.add(f"in context_management, the edit {kind!r} has no effect")
    if not is_asked or PRESERVE_THINKING in (model.defaults.get("chat_template_kwargs") or {}):
        return False
    can = any(map(can_keep_thoughts, model.runtime.vocabulary.templates.values()))
    if not can and "thinking" in model.runtime.info.capabilities:
        notes.add("in context_management, keeping all thoughts is up to the chat template")
    return can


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
    usual = model.defaults.get("reasoning_effort")
    budgets = [n for n in (thinking.budget_tokens, body.max_reasoning_tokens) if n is not None]
    return {
        "reasoning_effort": effort or ("medium" if usual in (None, "none") else usual),
        "max_reasoning_tokens": min(budgets, default=None),
    }
