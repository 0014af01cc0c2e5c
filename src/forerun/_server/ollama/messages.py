"""From Ollama's messages and tools to OpenAI's, which chat templates are written for."""

import itertools

from forerun._formats.pictures import MOST_PICTURES
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.notes import Notes
from forerun._server.ollama.schemas import OllamaMessage, OllamaToolCall
from forerun._server.pictures import content_of, picture_in
from forerun._text.exchanges import callers_of
from forerun._text.messages import joined

_RENAMED = {"thinking": "reasoning_content", "tool_name": "name"}
_FIELDS = {*OllamaMessage.__annotations__, *_RENAMED.values()}
_PICTURE_PLACE = "[img]"
_MOST_CONVERTED = 2**12  # pictures; those that a model cannot see do not count towards its limit


def chat_of(messages: list[OllamaMessage]) -> list[Object]:
    """Every call has an id, and so has every result that answers one."""
    if sum(len(given.get("images") or ()) for given in messages) > _MOST_CONVERTED:
        raise ApiError(f"the chat has more than {MOST_PICTURES} pictures; send fewer")
    chat: list[Object] = []
    follows_thought = False
    for given in messages:
        message = _converted(given)
        if follows_thought and message["role"] == "assistant":
            thoughts = (m.get("reasoning_content", "") for m in (chat.pop(), message))
            message["reasoning_content"] = joined(*map(str, thoughts))
        follows_thought = given["role"] == "thinking"
        chat.append(message)
    for at, message in enumerate(chat):
        if "tool_calls" in message and message["role"] != "tool":
            later = (chat[index] for index in range(at + 1, len(chat)))
            _pair(message, list(itertools.takewhile(lambda m: m["role"] == "tool", later)), at)
    return chat


def notes_on_fields(messages: list[OllamaMessage]) -> Notes:
    """Content and arguments may be left out, so a misspelt one would pass for an empty one."""
    notes = Notes()
    for message in messages:
        notes.add_unknown(message, _FIELDS, "a message", "counts only if the template reads it")
        for call in message.get("tool_calls") or ():
            notes.add_unknown(call, {"id", "type", "index", "function"}, "a call")
            notes.add_unknown(call["function"], {"name", "arguments", "index"}, "a call's function")
    return notes


def tool_of(tool: Object) -> Object:
    """Ollama's clients rebuild a schema with `required` before `properties`.

    Templates print the keys in order, so this gives them the order that users write.
    """
    match tool:
        case {"function": {"parameters": {"required": _, "properties": _} as schema} as function}:
            keys = list(schema)
            if keys[(at := keys.index("required")) :][:2] == ["required", "properties"]:
                keys[at : at + 2] = "properties", "required"
                parameters = {key: schema[key] for key in keys}
                return tool | {"function": {**function, "parameters": parameters}}
    return tool


def with_pictures(text: str, images: list[str] | None) -> str | list[Object]:
    """As in Ollama, each takes the place of the next "[img]", or else goes before the text."""
    if not images:
        return text
    first, *others = text.split(_PICTURE_PLACE, len(images))
    pictures = list(map(picture_in, images))
    placed = [piece for pair in zip(pictures, others, strict=False) for piece in pair]
    return content_of([*pictures[len(others) :], first, *placed])


def _converted(given: OllamaMessage) -> Object:
    if given["role"] == "thinking":  # Continue sends an answer's thought as a message before it
        if given.get("images"):
            raise ApiError("a thought cannot have pictures; put them in a user's message")
        return {"content": "", "role": "assistant", "reasoning_content": given.get("content") or ""}
    fields = {_RENAMED.get(key, key): value for key, value in given.items() if value}
    message: Object = {"content": "", **fields}
    message["content"] = with_pictures(message["content"], message.pop("images", None))
    if calls := given.get("tool_calls"):
        message["tool_calls"] = list(map(_call, calls))
    return message


def _call(given: OllamaToolCall) -> Object:
    function = {"name": given["function"]["name"], "arguments": given["function"].get("arguments")}
    return {"id": given.get("id"), "type": "function", "function": function}


def _pair(message: Object, results: list[Object], at: int) -> None:
    """A new id comes from the call's place, so it stays the same as the chat grows."""
    calls = message["tool_calls"]
    callers = callers_of(calls, results)
    for number, call in enumerate(calls):
        call["id"] = call["id"] or f"call_{at}_{number}"
    for result, caller in zip(results, callers, strict=True):
        if caller is not None:
            result["tool_call_id"] = calls[caller]["id"]
            if result.get("name") == calls[caller]["function"]["name"]:
                del result["name"]  # the id says as much, and OpenAI's clients give no more
