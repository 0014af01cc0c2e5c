"""The part of adapting a history that concerns a message's calls and the results that follow it."""

import collections
import hashlib
import itertools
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
        if "tool_calls" in message and results and probe.takes_results_inline:
            adapted.append(_with_results_inline(message, results, format, splices))
        elif _is_answer(message) and at and groups[at - 1][1] and probe.takes_results_inline:
            adapted[-1] |= {"content": message["content"] or splices.here("")}  # the same turn
        elif "tool_calls" in message:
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
    callers = callers_of(calls, results)
    if probe.hides_ids:  # it may still find names by them, so none may be absent or repeated
        calls = [call | {"id": f"call {at}"} for at, call in enumerate(calls)]
        message = message | {"tool_calls": calls}
        pairs = zip(results, callers, strict=True)
        results = [result | {"tool_call_id": f"call {at}"} for result, at in pairs]
    by_call: list[list[Message]] = [[] for _ in calls]
    for number, (result, at) in enumerate(zip(results, callers, strict=True)):
        # Templates name a result by its call's id, and may fail if there is no such call.
        if at is None or result.get("tool_call_id") != calls[at].get("id"):
            results[number] = result = {"name": _name(calls, at, result)} | result
        by_call[-1 if at is None else at].append(result)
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


def callers_of(calls: list[dict[str, Any]], results: list[Message]) -> list[int | None]:
    """The call that each result answers: by id, then by name, then in order. None for a stray."""
    waiting: dict[tuple[str, str], collections.deque[int]] = collections.defaultdict(
        collections.deque
    )
    for at, call in enumerate(calls):  # an id may be any JSON value
        for key in {*itertools.product((str(call.get("id") or ""), ""), (_name(calls, at), ""))}:
            waiting[key].append(at)
    has_ids = any(call.get("id") for call in calls)
    callers: list[int | None] = []
    answered = set()
    for result in results:
        id = str(result.get("tool_call_id") or "") * has_ids
        queue = waiting.get((id, _given_name(result))) or waiting.get((id, ""))
        while queue and len(queue) > 1 and queue[0] in answered:
            queue.popleft()
        callers.append(queue[0] if queue else None)
        answered.add(callers[-1])
    return callers


def _given_name(result: Message) -> str:
    return str(result.get("name") or result.get("tool_name") or "")  # the second is Ollama's


def _name(calls: list[dict[str, Any]], at: int | None, result: Message | None = None) -> str:
    """Of the call at this place, or else as a stray result gives it."""
    if at is None:
        return _given_name(result or {}) or "unknown"
    return str(calls[at]["function"]["name"])


def _with_results_inline(
    message: Message, results: list[Message], format: CallFormat, splices: Splices
) -> Message:
    calls = message["tool_calls"]
    pairs = zip(callers_of(calls, results), results, strict=True)
    responses = [
        {"name": _name(calls, at, result), "response": result["content"]}
        for at, result in sorted(pairs, key=lambda pair: len(calls) if pair[0] is None else pair[0])
    ]
    if message["content"]:  # the template would write it after the results
        message = _with_text_spliced(message, format, splices)
    return message | {"tool_responses": responses}


def _with_short_ids(message: Message, results: list[Message], at: int) -> list[Message]:
    """A new id is made from the given one, or else from its place, so it never changes."""
    if message["role"] == "tool":
        return [message | {"tool_call_id": _short(message.get("tool_call_id") or at)}]
    if not (calls := message.get("tool_calls")):
        return [message]
    callers = callers_of(calls, results)
    ids = [_short(call.get("id") or (at, number)) for number, call in enumerate(calls)]
    calls = [call | {"id": short} for call, short in zip(calls, ids, strict=True)]
    return [
        message | {"tool_calls": calls},
        *(
            result | {"tool_call_id": _short(result["tool_call_id"]) if n is None else ids[n]}
            for result, n in zip(results, callers, strict=True)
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
