"""Anthropic's client and types, pointed at a test's server."""

import json

import anthropic
import pydantic

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def client_of(site, kind=anthropic.Anthropic):
    is_async = kind is anthropic.AsyncAnthropic
    http = anthropic.DefaultAsyncHttpxClient if is_async else anthropic.DefaultHttpxClient
    options = {"max_retries": 0, "timeout": 120, "http_client": http(trust_env=False)}
    return kind(base_url=site.url, api_key="none", **options)


def events_of(response):
    """A stream's events, each checked against the package's types."""
    assert response.status_code == 200, response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        if event["type"] == "error":
            anthropic.types.ErrorResponse.model_validate(event, strict=True)
        elif event["type"] != "ping":
            _EVENT.validate_python(event, strict=True)
    return events


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return anthropic.types.ErrorResponse.model_validate(response.json(), strict=True).error


def text(words, **others):
    return {"type": "text", "text": words, **others}
