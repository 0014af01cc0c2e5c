"""Writes calls as each family's models do, choosing at random wherever they have a choice."""

import json

_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "/": "\\/", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def json_text(value, chance):
    """With any escapes, keys in any order, and compact or spaced."""
    space = chance.choice(["", " "])
    if isinstance(value, str):
        return '"' + "".join(_json_character(c, chance) for c in value) + '"'
    if isinstance(value, list):
        return "[" + f",{space}".join(json_text(item, chance) for item in value) + "]"
    if isinstance(value, dict):
        items = (
            f"{json_text(key, chance)}:{space}{json_text(item, chance)}"
            for key, item in _shuffled(value, chance)
        )
        return "{" + f",{space}".join(items) + "}"
    return json.dumps(value)


def _json_character(character, chance):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    ways = ["".join(f"\\u{chance.choice([unit, unit.upper()])}" for unit in units)]
    if character in _SHORT_ESCAPES:
        ways.append(_SHORT_ESCAPES[character])
    if character >= " " and character not in '"\\':
        ways += [character] * 3
    return chance.choice(ways)


def _shuffled(mapping, chance):
    return chance.sample(list(mapping.items()), len(mapping))


def _gemma(value, chance):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return "[" + ",".join(_gemma(item, chance) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma(v, chance)}" for k, v in _shuffled(value, chance)) + "}"
    return json.dumps(value)


def _python(arguments, chance):
    spell = chance.choice([repr, ascii])
    return ", ".join(f"{key}={spell(value)}" for key, value in _shuffled(arguments, chance))


def _xml(arguments, chance):
    return "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else json_text(value, chance)}\n"
        "</parameter>\n"
        for key, value in _shuffled(arguments, chance)
    )


def written(call_format, calls, chance):
    """`calls` are pairs of a name and arguments. Harmony has one call to a turn."""
    key = "parameters" if call_format == "llama3" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {json_text(a, chance)}}}' for name, a in calls]
    match call_format:
        case "hermes" | None:
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)
        case "llama3":
            return chance.choice(["", "<|python_tag|>"]) + "; ".join(objects)
        case "granite3":
            return f"<|tool_call|>[{', '.join(objects)}]"
        case "mistral list":
            return f"[TOOL_CALLS]{chance.choice(['', ' '])}[{', '.join(objects)}]"
        case "mistral args":
            id = chance.choice(["", "[CALL_ID]a1B2c3D4e"])
            return "".join(f"[TOOL_CALLS]{n}{id}[ARGS]{json_text(a, chance)}" for n, a in calls)
        case "gemma4":
            return "".join(f"<|tool_call>call:{n}{_gemma(a, chance)}<tool_call|>" for n, a in calls)
        case "python":
            listed = ", ".join(f"{name}({_python(a, chance)})" for name, a in calls)
            return f"<|tool_call_start|>[{listed}]<|tool_call_end|>"
        case "xml":
            return "\n".join(
                f"<tool_call>\n<function={name}>\n{_xml(a, chance)}</function>\n</tool_call>"
                for name, a in calls
            )
    ((name, arguments),) = calls
    to, channel = f" to=functions.{name}", "<|channel|>commentary"
    header = chance.choice([to + channel, channel + to])
    kind = chance.choice(["", " json", " <|constrain|>json"])
    return f"{header}{kind}<|message|>{json_text(arguments, chance)}"
