"""The part of adapting a history that concerns a message's calls and the results that follow it."""

import collections
import hashlib
from typing import Any

from forerun._text.call_formats import CallFormat
from forerun._text.messages import Message, joined, thought_of
from forerun._text.splices import Splices
from forerun._text.template_probe import ID_LENGTH, Calls, TemplateProbe
from forerun._text.thought_formats import HARMONY
from forerun._text.tool_prompts import wrapped_results


def adapted_exchanges(
    messages: list[Message], probe: TemplateProbe, format: CallFormat, splices: Splices
) -> list[Message]:
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    answers = (at for at, (m, _) in enumerate(groups) if _is_answer(m))
    last_answer = max(answers, default=-1)
    needs_short_ids = probe.renders("uct") and not probe.renders("uct", Calls(long_ids=True))
    adapted = []
    for at, (message, results) in enumerate(groups):
        if needs_short_ids:
            message, *results = _with_short_ids(message, results, at)
        if "tool_calls" in message:
            # A template may drop the text beside calls once a final answer has followed.
            shape = "uctau" if at < last_answer else "uct"
            adapted += _exchange(message, results, shape, probe, format, splices)
        else:
            adapted.append(message)
    return adapted


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _exchange(
    message: Message,
    results: list[Message],
    shape: str,
    probe: TemplateProbe,
    format: CallFormat,
    splices: Splices,
) -> list[Message]:
    calls = message["tool_calls"]
    has = Calls(
        text=bool(message["content"]),
        thought=bool(thought_of(message)),
        several=len(calls) > 1,
        raw_arguments=any(isinstance(call["function"]["arguments"], str) for call in calls),
    )
    results = _with_strays_named(calls, results)
    by_call = _by_call(calls, results)
    in_order = [result for own in by_call for result in own]
    if probe.written_format is format:
        if probe.renders(shape, has):
            return [message, *(results if probe.shows_ids else in_order)]
        # Calls as text are closest to what the model wrote, but some templates render a result
        # only after a call that they have written themselves.
        bare = has._replace(text=False, several=False)
        if not probe.renders("uata") and probe.renders(shape, bare):
            if not probe.renders(shape, bare._replace(text=has.text)):
                message = _with_text_spliced(message, format, splices)
            if probe.renders(shape, has._replace(text=False)):
                return [message, *(results if probe.shows_ids else in_order)]
            return _one_by_one(message, by_call)
    if in_order and not (probe.knows_results and probe.renders("uat")):
        in_order = [wrapped_results(in_order)]
    return [_with_calls_as_text(message, format, splices), *in_order]


def _with_strays_named(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    """Templates name a result by its call's id, and may fail if there is no such call."""
    ids, named = {repr(call.get("id")) for call in calls}, []  # an id may be any JSON value
    for position, result in enumerate(results):
        id = result.get("tool_call_id")
        is_in_place = id is None and position < len(calls)
        name = calls[position]["function"]["name"] if is_in_place else "unknown"
        named.append(result if repr(id) in ids else {"name": name} | result)
    return named


def _by_call(calls: list[dict[str, Any]], results: list[Message]) -> list[list[Message]]:
    """Each call's results: by id, or by position if they have none. Strays go to the last call."""
    waiting: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
    for at, call in enumerate(calls):
        waiting[str(call.get("id"))].append(at)
    by_call: list[list[Message]] = [[] for _ in calls]
    for position, result in enumerate(results):
        if queue := waiting.get(str(result.get("tool_call_id"))):
            at = queue.popleft() if len(queue) > 1 else queue[0]
        else:
            at = len(calls) if "tool_call_id" in result else position
        by_call[min(at, len(calls) - 1)].append(result)
    return by_call


def _with_short_ids(message: Message, results: list[Message], at: int) -> list[Message]:
    """A new id is made from the given one, or else from its place, so it never changes."""
    if message["role"] == "tool":
        return [message | {"tool_call_id": _short(message.get("tool_call_id") or at)}]
    if not (calls := message.get("tool_calls")):
        return [message]
    ids = [_short(call.get("id") or (at, number)) for number, call in enumerate(calls)]
    calls = [call | {"id": short} for call, short in zip(calls, ids, strict=True)]
    return [
        message | {"tool_calls": calls},
        *(
            result | {"tool_call_id": _short(result.get("tool_call_id") or ids[number % len(ids)])}
            for number, result in enumerate(results)
        ),
    ]


def _short(id: object) -> str:
    if isinstance(id, str) and len(id) == ID_LENGTH:
        return id
    return hashlib.sha256(str(id).encode()).hexdigest()[:ID_LENGTH]


def _with_text_spliced(message: Message, format: CallFormat, splices: Splices) -> Message:
    """The text goes before the first call, where the model wrote it."""
    anchor, text = format.tag, message["content"]
    if not anchor:  # in Harmony, it is a message of its own on the commentary channel
        anchor = HARMONY.gap
        text = anchor + HARMONY.answer_openings[-1] + text + HARMONY.answer_closing
    first, *others = message["tool_calls"]
    function = first["function"] | {
        "name": splices.before(anchor, text) + first["function"]["name"]
    }
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _one_by_one(message: Message, by_call: list[list[Message]]) -> list[Message]:
    messages = []
    for call, results in zip(message["tool_calls"], by_call, strict=True):
        messages += [message | {"tool_calls": [call]}, *results]
        message = {"role": "assistant", "content": ""}
    return messages


def _with_calls_as_text(message: Message, format: CallFormat, splices: Splices) -> Message:
    plain = dict(message)
    functions = [call["function"] for call in plain.pop("tool_calls")]
    # Spliced, or a template would take a "</think>" in an argument for the end of a thought.
    calls = format.write([(f["name"], f["arguments"]) for f in functions])
    if message["content"] and format.untagged_at_start:
        calls = format.tag + calls
    return plain | {"content": joined(message["content"], splices.here(calls), gap="\n")}
