"""From a conversation's items to OpenAI-style messages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.notes import Notes
from forerun._server.pictures import content_of, picture_at
from forerun._server.responses.items import is_picture
from forerun._server.responses.tools import flat_name
from forerun._server.thoughts import unpacked_thought
from forerun._text.messages import joined

TOOL_LISTS = ("additional_tools", "tool_search_output")
_READ = (
    *("message", "reasoning", "function_call", "custom_tool_call"),
    *("function_call_output", "custom_tool_call_output", *TOOL_LISTS),
)
_OF_HOSTED_TOOL = re.compile(r"mcp_\w{1,50}|\w{1,50}_call(_output)?|program(_output)?")


def is_read(kind: str, place: str, notes: Notes) -> bool:
    """Whether items of this type reach the model. Raises for a type that cannot be left out."""
    if kind in _READ:
        return True
    if not _OF_HOSTED_TOOL.fullmatch(kind):
        raise ApiError(
            f"{place}: items of the type {kind[:100]!r} are not supported; send messages, "
            "reasoning, and the calls and outputs of function and custom tools",
            f"{place}.type",
        )
    notes.add(f"{kind!r} items belong to a tool that cannot run here, and are left out")
    return False


@dataclass
class _Turn:
    """The items of one answer, which become one message again."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str | Object] = field(default_factory=list)  # and pictures
    calls: list[Object] = field(default_factory=list)

    def message(self) -> Object:
        message: Object = {"content": content_of(self.texts), "role": "assistant"}
        if self.calls:
            message["tool_calls"] = self.calls
        if thought := joined(*self.thoughts):
            message["reasoning_content"] = thought
        return message


def messages_of(items: Iterable[Object], notes: Notes) -> list[Object]:
    """Takes items that `is_read` accepts. Keys come in the order that Chat Completions gives."""
    chat: list[Object | _Turn] = []

    def turn(*, for_call: bool = False) -> _Turn:
        """An answer without calls ends with its text. One with calls goes on until a result."""
        last = chat[-1] if chat else None
        if not isinstance(last, _Turn) or (last.texts and not last.calls and not for_call):
            chat.append(last := _Turn())
        return last

    for item in items:
        match item["type"]:
            case "message" if item["role"] == "assistant":
                turn().texts.extend(_pieces(item["content"]) or [""])
            case "message":
                chat.append({"content": content_of(_pieces(item["content"])), "role": item["role"]})
            case "reasoning" if thought := _thought(item, notes):
                turn().thoughts.append(thought)
            case "function_call" | "custom_tool_call":
                turn(for_call=True).calls.append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                chat.append(_result(item))
    return [entry.message() if isinstance(entry, _Turn) else entry for entry in chat]


def without_earlier_thoughts(messages: list[Object]) -> list[Object]:
    """Keeps those since the last question."""
    last = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=0)
    earlier = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages[:last]]
    return earlier + messages[last:]


def _pieces(content: str | list[Object]) -> list[str | Object]:
    if isinstance(content, str):
        return [content]
    return [
        picture_at(part["image_url"], part.get("detail")) if is_picture(part) else part["text"]
        for part in content
    ]


def _call(item: Object) -> Object:
    arguments = item["arguments"] if item["type"] == "function_call" else {"input": item["input"]}
    function = {"name": flat_name(item["name"], item.get("namespace")), "arguments": arguments}
    return {"id": item["call_id"], "type": "function", "function": function}


def _result(item: Object) -> Object:
    """Without an id, it finds its call by name."""
    result = {"content": content_of(_pieces(item["output"])), "role": "tool"}
    if not item.get("call_id") and (name := item.get("name")):
        return result | {"name": flat_name(name, item.get("namespace"))}
    return result | {"tool_call_id": item.get("call_id")}


def _thought(item: Object, notes: Notes) -> str:
    if text := "".join(part["text"] for part in item.get("content") or ()):
        return text
    if packed := item.get("encrypted_content"):
        if (thought := unpacked_thought(packed)) is not None:
            return thought
        notes.add("another server's encrypted_content cannot be read, and is left out")
    return joined(*(part["text"] for part in item.get("summary") or ()))
