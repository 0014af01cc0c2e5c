"""Gets tools, calls and their results into a prompt, even if the template does not support them."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from forerun._errors import ForerunError
from forerun._text.calls import HERMES, LLAMA3, CallFormat

Message = dict[str, Any]

_DESCRIPTION = """\
Call these tools when a question needs what they can tell you:
<tools>
{tools}
</tools>

To call a tool, write:
{example}

For anything else, and once a tool has given its result, reply in plain words."""
# Given a result between tags, small models only repeat it.
_RESULT = "The result is: "
_AFTER_RESULTS = "\n\nWhat does that tell us? Answer in plain words if you can."


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does by itself."""

    format: CallFormat
    lists_tools: bool
    writes_calls: bool
    has_system: bool


@functools.lru_cache(maxsize=16)
def tool_support(source: str) -> ToolSupport:
    """Renders probe chats to find out. A template with an unknown call format gets no tools."""
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": "probe_name", "description": "probe_description", "parameters": parameters}
    call = {"name": "probe_name", "arguments": {"probe_key": "x"}}
    tools, user = [{"type": "function", "function": function}], {"role": "user", "content": "x"}
    calls = [{"id": "probe_id0", "type": "function", "function": call}]
    exchange = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "probe_id0", "content": "probe_result"},
    ]
    called = re.sub(r"\s", "", _attempt(source, [user, *exchange], tools))
    is_llama = '{"name":"probe_name","parameters":{"probe_key"' in called
    is_hermes = '<tool_call>{"name":"probe_name","arguments":{"probe_key"' in called
    is_foreign = "tool_calls" in source and not is_llama and not is_hermes
    system = {"role": "system", "content": "probe_system"}
    return ToolSupport(
        format=LLAMA3 if is_llama else HERMES,
        lists_tools=not is_foreign and "probe_description" in _attempt(source, [user], tools),
        writes_calls=(is_llama or is_hermes) and "probe_result" in called,
        has_system="probe_system" in _attempt(source, [system, user], None),
    )


def _attempt(source: str, messages: list[Any], tools: list[Any] | None) -> str:
    from forerun._text.template import render  # Jinja is slow to import

    fixed = {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
    try:
        return render(source, {**fixed, "messages": messages, "tools": tools})
    except ForerunError:
        return ""


def with_calls_written(messages: list[Message], support: ToolSupport) -> list[Message]:
    """Calls and results that the template would drop or refuse become the text of messages."""
    written: list[Message] = []
    previous_role = None
    for message in messages:
        role, calls = message["role"], message.get("tool_calls", ())
        # Llama's templates refuse a second call, and drop any text beside the first.
        is_too_much = support.format is LLAMA3 and (len(calls) > 1 or message["content"])
        if calls and (is_too_much or not support.writes_calls):
            written.append(_calls_as_text(message, support.format))
        elif role == "tool" and not support.writes_calls:
            result = _RESULT + message["content"] + _AFTER_RESULTS
            if previous_role == "tool":  # many templates want the roles to alternate
                result = f"{written.pop()['content'].removesuffix(_AFTER_RESULTS)}\n{result}"
            written.append({"role": "user", "content": result})
        else:
            written.append(message)
        previous_role = role
    return written


def _calls_as_text(message: Message, format: CallFormat) -> Message:
    plain = dict(message)
    functions = [call["function"] for call in plain.pop("tool_calls")]
    calls = format.separator.join(format.write(f["name"], f["arguments"]) for f in functions)
    return plain | {"content": "\n".join(filter(None, [message["content"], calls]))}


def describe_tools(tools: list[dict[str, Any]], support: ToolSupport) -> str:
    return _DESCRIPTION.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=support.format.write("function_name", {"argument_name": "value"}),
    )
