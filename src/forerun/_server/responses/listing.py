"""A stored response's input items, a page at a time, in the form in which OpenAI returns them."""

import json

from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.responses.items import is_picture
from forerun._server.responses.store import Stored

_MOST_ITEMS = 100


def input_page(id: str, stored: Stored, after: str, limit: str, order: str) -> Object:
    """The last three are the query's parameters."""
    if limit not in map(str, range(1, _MOST_ITEMS + 1)):
        raise ApiError(f"limit must be a whole number from 1 to {_MOST_ITEMS}", "limit")
    if order not in ("asc", "desc"):
        raise ApiError("order must be asc or desc", "order")
    items = [json.loads(item, parse_constant=lambda infinity: None) for item in stored.inputs]
    ids = set()
    for at, item in enumerate(items):
        if not item.get("id") or item["id"] in ids:  # a page has to be able to start after any
            item["id"] = f"item_{id.removeprefix('resp_')}_{at}"
        ids.add(item["id"])
    if order == "desc":
        items.reverse()
    if after and after not in ids:
        raise ApiError(f"the response has no input item {after[:100]!r}", "after")
    start = next((at + 1 for at, item in enumerate(items) if item["id"] == after), 0)
    page = list(map(_shown, items[start : start + int(limit)]))
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": start + len(page) < len(items),
    }


def _shown(item: Object) -> Object:
    item = {"status": "completed"} | item
    match item["type"]:
        case "message" if item["role"] == "assistant":
            item["content"] = _parts(item["content"], "output_text", annotations=[])
        case "message":
            item["content"] = _parts(item["content"], "input_text")
        case "reasoning":
            item["content"] = _parts(item.get("content") or [], "reasoning_text")
            item["summary"] = _parts(item.get("summary") or [], "summary_text")
        case "function_call_output" | "custom_tool_call_output" if isinstance(item["output"], list):
            item["output"] = _parts(item["output"], "input_text")
        case "additional_tools":
            item["role"] = "developer"
    return item


def _parts(content: str | list[Object], kind: str, **more: object) -> list[Object]:
    return [
        part | {"detail": part.get("detail") or "auto"}
        if is_picture(part)
        else {"type": kind, "text": part["text"], **more}
        for part in ([{"text": content}] if isinstance(content, str) else content)
    ]
