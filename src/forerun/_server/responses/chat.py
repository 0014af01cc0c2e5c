"""From a request, and the stored items that it names, to a chat and its settings."""

import json
from collections.abc import Iterator
from typing import cast

from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import Object, declared_settings
from forerun._server.notes import Notes
from forerun._server.responses.history import (
    TOOL_LISTS,
    is_read,
    messages_of,
    without_earlier_thoughts,
)
from forerun._server.responses.items import declared, pictures_in, type_of
from forerun._server.responses.schemas import ResponsesRequest
from forerun._server.responses.store import Store, not_stored, size_of
from forerun._server.responses.tools import Toolbox
from forerun._server.served import Messages, ServedModel
from forerun._server.thoughts import keep_earlier_thoughts
from forerun._text.chat import with_instruction

CONVERSATION_BYTES = 2**24  # with all that it takes from the store, but without pictures


class Chat:
    def __init__(self, model: ServedModel, body: ResponsesRequest, store: Store) -> None:
        self.notes = Notes(_without_effect(body))
        self.inputs, items = _within_limit(self._inputs(body, store))  # as JSON, and parsed
        self.tools = Toolbox(self.notes)
        self.tools.add(tool.as_given() for tool in body.tools or ())
        for item in items:
            if item["type"] in TOOL_LISTS:
                self.tools.add(item["tools"], may_repeat=True)
        self.messages = self._messages(model, body, items)
        self.given = self._given(body)
        if body.reasoning and body.reasoning.context == "all_turns":
            keep_earlier_thoughts(model, self.given, self.notes)

    def _inputs(self, body: ResponsesRequest, store: Store) -> Iterator[str]:
        if previous := body.previous_response_id:
            if not (stored := store.get(previous)):
                message = f"{not_stored('response', previous)}; send the whole conversation"
                raise ApiError(message, "previous_response_id", code="previous_response_not_found")
            yield from stored.inputs
            yield from stored.outputs.values()
        given = body.input
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        for index, item in enumerate(cast(list[Object], items)):
            kind, place = type_of(item), f"input[{index}]"
            if kind == "item_reference":
                if not (found := store.item(item["id"])):
                    message = f"{not_stored('item', item['id'])}; send the item itself"
                    raise ApiError(message, f"{place}.id", code="item_not_found")
                yield found
            elif is_read(kind, place, self.notes):
                yield json.dumps(declared(item, self.notes), separators=(",", ":"))

    def _messages(
        self, model: ServedModel, body: ResponsesRequest, items: list[Object]
    ) -> Messages:
        chat = messages_of(items, self.notes)
        if body.reasoning and body.reasoning.context == "current_turn":
            chat = without_earlier_thoughts(chat)
        if body.instructions:
            chat.insert(0, {"content": body.instructions, "role": "system"})
        if not chat:
            message = "input is required: a text, or a list with at least one message"
            raise ApiError(message, "input", code="missing_required_parameter")
        if body.text and body.text.format and (description := body.text.format.description):
            return with_instruction(model.prompt(chat), description, model.runtime.room)
        return chat

    def _given(self, body: ResponsesRequest) -> Object:
        given = declared_settings(body, ResponsesRequest) | body.sampling()
        given |= {
            "tools": None
            if body.tools is None and not self.tools.offered
            else self.tools.functions,
            "tool_choice": self.tools.choice(body.tool_choice),
            "max_tokens": body.max_output_tokens,
            "reasoning_effort": body.reasoning and body.reasoning.effort,
        }
        if body.text and (format := body.text.format):
            if (schema := format.as_schema()) is not None and "json_schema" in given:
                raise ApiError("give text.format or json_schema, not both", "text.format")
            given.setdefault("json_schema", schema)
        return given


def _within_limit(items: Iterator[str]) -> tuple[tuple[str, ...], list[Object]]:
    """A small request can name many large stored items."""
    kept, parsed, size, in_pictures = [], [], 0, 0
    for item in items:
        kept.append(item)
        parsed.append(json.loads(item))
        size += size_of(item)
        in_pictures += sum(map(len, pictures_in(parsed[-1])))
        if in_pictures > limits.PICTURE_BYTES + limits.BODY_BYTES:
            message = f"the conversation's pictures are over {limits.PICTURE_BYTES:,} bytes"
            raise ApiError(f"{message}; start a new one", "input", code="context_length_exceeded")
        if size - in_pictures > CONVERSATION_BYTES:
            message = f"the conversation is over {CONVERSATION_BYTES:,} bytes; shorten it"
            raise ApiError(message, "input", code="context_length_exceeded")
    return tuple(kept), parsed


def _without_effect(body: ResponsesRequest) -> Iterator[str]:
    if body.text and body.text.verbosity not in (None, "medium"):
        yield "text.verbosity has no effect"
    reasoning = body.reasoning
    if reasoning and (reasoning.summary or reasoning.generate_summary) not in (None, "none"):
        yield "reasoning.summary has no effect: a thought is returned whole, as its content"
    if body.truncation == "auto":
        yield "truncation has no effect: an input that is too long is refused"
    if body.context_management:
        yield "context_management has no effect: nothing is compacted"
