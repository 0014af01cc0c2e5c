"""Turns a request's tools into the plain functions that a model knows, and names back again."""

from collections.abc import Iterable
from typing import NamedTuple

from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.notes import Notes
from forerun._settings.sizes import TOOL_COUNT, require_at_most

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class Callee(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """Not with a dot, which some call formats read as their own syntax."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """Takes tools that have been checked, as dicts. Adds to `notes` what has no effect."""

    def __init__(self, notes: Notes) -> None:
        self.functions: list[Object] = []  # in the form of Chat Completions
        self.offered: list[Object] = []  # the tools that those came from
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self._notes = notes

    def add(self, tools: Iterable[Object], *, may_repeat: bool = False) -> None:
        """With `may_repeat`, a tool that is already here is skipped."""
        for tool in tools:
            if tool["type"] == "namespace":
                members, namespace, preface = tool["tools"], tool["name"], tool["description"]
            elif tool["type"] in ("function", "custom"):
                members, namespace, preface = [tool], None, None
            else:
                kind = tool["type"][:100]
                self._notes.add(f"the {kind!r} tool cannot run here, and is not offered")
                continue
            self.offered.append(tool)
            for member in members:
                callee = Callee(member["name"], namespace, member["type"] == "custom")
                name = flat_name(callee.name, namespace)
                if not may_repeat or self.callees.get(name) != callee:
                    self._add(member, name, preface)
                    self.callees[name], preface = callee, None

    def choice(self, given: str | Object | None) -> str | Object | None:
        """A `tool_choice` in the form of Chat Completions."""
        match given:
            case None | str():
                return given
            case {"type": "allowed_tools", "tools": [*tools]}:
                require_at_most("tool_choice", len(tools), TOOL_COUNT, "tools")
                mode = given.get("mode", "auto")
                allowed = [choice for tool in tools if (choice := self._named(tool))]
                if allowed and mode in ("auto", "required"):
                    within = {"mode": mode, "tools": allowed}
                    return {"type": "allowed_tools", "allowed_tools": within}
                if mode == "auto":
                    return "none"
            case _ if choice := self._named(given):
                return choice
        raise ApiError(
            'tool_choice must name function or custom tools, like {"type": "function", "name": '
            '...} or {"type": "allowed_tools", "mode": "auto", "tools": [...]}; hosted tools '
            "cannot run here",
            "tool_choice",
        )

    def _named(self, tool: object) -> Object | None:
        """None for a hosted tool."""
        match tool:
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                name = flat_name(name, namespace)
            case {"type": "function" | "custom", "name": str(name)}:
                pass
            case {"type": str(kind)} if kind not in ("function", "custom"):
                return None
            case _:
                message = 'in tool_choice, a tool is like {"type": "function", "name": ...}'
                raise ApiError(message, "tool_choice")
        return {"type": "function", "function": {"name": name}}

    def _add(self, tool: Object, name: str, preface: str | None) -> None:
        """`preface` is a namespace's description, which only its first tool carries."""
        require_at_most("tools", len(self.functions) + 1, TOOL_COUNT, "tools")
        function = {key: value for key, value in tool.items() if key in _FUNCTION_KEYS}
        function["name"] = name
        if preface:
            function["description"] = f"{preface}\n\n{tool.get('description', '')}".rstrip()
        if tool.get("defer_loading"):
            self._notes.add("defer_loading has no effect: every tool is shown from the start")
        if "direct" not in (tool.get("allowed_callers") or ["direct"]):
            self._notes.add("allowed_callers has no effect: the model may call every tool")
        if tool["type"] == "custom":
            properties = {"input": self._input_schema(tool)}
            function["parameters"] = {
                "type": "object",
                "properties": properties,
                "required": ["input"],
            }
        elif "output_schema" in tool:
            self._notes.add("a tool's output_schema is not shown to the model")
        self.functions.append({"type": "function", "function": function})

    def _input_schema(self, tool: Object) -> Object:
        match tool.get("format"):
            case {"type": "grammar", "syntax": "regex", "definition": regex}:
                return {"type": "string", "pattern": f"^(?:{regex})$"}
            case {"type": "grammar", "definition": grammar}:
                note = f"the grammar of {tool['name'][:100]!r} is shown to the model, not enforced"
                self._notes.add(note)
                return {"type": "string", "description": f"In this Lark grammar:\n{grammar}"}
        return {"type": "string"}
