"""From Anthropic's tools and tool choice to settings."""

from pydantic import ValidationError

from forerun._server.anthropic.schemas import AnthropicChat, AnthropicTool
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.notes import Notes

_MODES = {"auto": "auto", "any": "required", "none": "none"}


def tool_settings(body: AnthropicChat, changes: list[tuple[str, Object]], notes: Notes) -> Object:
    """`changes` are the blocks by which system messages add and remove tools, with their paths."""
    tools, offered = _changed(body.tools or [], changes, notes), []
    for tool in tools:
        if _is_callable(tool):
            offered.append(_function(tool))
        else:
            name = (tool.name or tool.type or "")[:60]
            notes.add(f"the tool {name!r} needs Anthropic's servers, so the model is not shown it")
        if tool.defer_loading:
            notes.add("defer_loading has no effect: every tool is shown from the start")
    settings: Object = {} if body.tools is None and not changes else {"tools": offered}
    if choice := body.tool_choice:
        if choice.name and any(t.name == choice.name and not _is_callable(t) for t in tools):
            name = choice.name[:60]
            raise ApiError(f"tool_choice names {name!r}, which needs Anthropic's servers")
        named = {"type": "function", "function": {"name": choice.name}}
        settings["tool_choice"] = _MODES.get(choice.type, named)
        if choice.disable_parallel_tool_use is not None:
            settings["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return settings


def _is_callable(tool: AnthropicTool) -> bool:
    return tool.input_schema is not None and "direct" in (tool.allowed_callers or ["direct"])


def _function(tool: AnthropicTool) -> Object:
    """Templates print this, so its keys are in the order that OpenAI's clients give them."""
    schema = tool.input_schema or {}
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": schema | {"examples": tool.input_examples} if tool.input_examples else schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _changed(
    tools: list[AnthropicTool], changes: list[tuple[str, Object]], notes: Notes
) -> list[AnthropicTool]:
    """Templates list tools once, so the list is the one in force at the chat's end."""
    added: dict[str | None, AnthropicTool] = {}
    removed: set[str | None] = set()
    for path, change in changes:
        match change["type"], change.get("tool"):
            case "tool_addition", {"definition": definition}:
                try:
                    tool = AnthropicTool.model_validate(definition)
                except ValidationError:
                    raise ApiError(f"{path}: a tool needs name and input_schema") from None
                notes.add_unknown(tool.model_extra or {}, tool.harmless, "a tool")
                added[tool.name] = tool
                removed.discard(tool.name)
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                removed.discard(name)
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                removed.add(name)
            case kind, _:
                notes.add(f"a {kind} block that names none of the request's tools is ignored")
    kept = [tool for tool in tools if tool.name not in added]
    return [tool for tool in (*kept, *added.values()) if tool.name not in removed]
