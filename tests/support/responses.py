"""Calls /v1/responses, and holds all that comes back to the types of the openai package."""

import json
import typing

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

RESPONSES = "/v1/responses"
# What the server adds. OpenAI's own also sends the last three, though its types lack them.
_ADDED = {
    ("Response", "timings"),
    ("Response", "seed"),
    ("ResponseInProgressEvent", "prompt_progress"),
    ("Response", "store"),
    ("ResponseErrorEvent", "error"),
    ("ResponseCustomToolCall", "status"),
}
_EVENTS = {
    typing.get_args(event.model_fields["type"].annotation)[0]: event
    for event in typing.get_args(typing.get_args(ResponseStreamEvent)[0])
}


def validated(schema, value):
    """No field is missing, of another type, or unknown."""
    assert set(_extras(schema.model_validate_json(json.dumps(value), strict=True))) <= _ADDED
    return value


def _extras(value):
    if isinstance(value, BaseModel):
        yield from ((type(value).__name__, name) for name in value.model_extra)
        value = [getattr(value, name) for name in type(value).model_fields]
    for item in value if isinstance(value, list) else ():
        yield from _extras(item)


def respond(site, **body):
    reply = site.http.post(RESPONSES, content=json.dumps(body))
    assert reply.status_code == 200, reply.text
    return validated(Response, reply.json())


def stream(site, **body):
    reply = site.http.post(RESPONSES, content=json.dumps(body | {"stream": True}))
    assert reply.status_code == 200, reply.text
    return checked_events(reply.text)


def raw_events(text):
    *frames, rest = text.split("\n\n")
    pairs = [frame.split("\n") for frame in frames]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [e["type"] == "response.created" for e in events] == [True] + [False] * len(events[1:])
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    assert not rest
    return events


def checked_events(text):
    """A stream's events. The pieces of each item add up to what its last event says of it."""
    events = [validated(_EVENTS[event["type"]], event) for event in raw_events(text)]
    output = events[-1]["response"]["output"]
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[0]["item"]["id"]) == ("response.output_item.added", item["id"])
        assert {event["item_id"] for event in own if "item_id" in event} <= {item["id"]}
        pieces = [event["delta"] for event in own if "delta" in event]
        assert text_in(own[0]["item"]) + "".join(pieces) == text_in(item)
        if events[-1]["type"] != "response.failed":
            assert (own[-1]["type"], own[-1]["item"]) == ("response.output_item.done", item)
    indexes = [event["output_index"] for event in events if "output_index" in event]
    assert indexes == sorted(indexes) and set(indexes) == set(range(len(output)))
    return events


def text_in(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item.get("arguments", item.get("input"))


def said(response):
    return [(item["type"], text_in(item)) for item in response["output"]]


def call(name, **arguments):
    """As the scripted model writes it."""
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"
