"""How large the parts of a request may be, and cheap ways to count them before any other work.

docs/api.md states each figure.
"""

from collections.abc import Mapping

from forerun._errors import setting_error

VALUES = 2**17  # in one setting, at any depth
CHARACTERS = 2**21  # of a constraint, or of all stop strings
TOOL_COUNT = 2**12
STOP_COUNT = 2**14
# In the JSON text of a request. Parsed, each takes some 40 and 200 bytes.
JSON_VALUES = 2**21
JSON_CONTAINERS = 2**18

_BLOCK = 2**16
_SCALARS = (str, int, float, type(None))


def require_at_most(setting: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise setting_error(setting, f"{setting} is too large, with over {most:,} {what}; use less")


def require_few_values(setting: str, value: object) -> None:
    require_at_most(setting, count_values(value, VALUES), VALUES, "values")


def count_values(value: object, most: int) -> int:
    """The items of all the lists and mappings in a value. It stops counting beyond `most`."""
    count, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, _SCALARS) or not isinstance(item, dict | list | tuple | Mapping):
            continue
        if (count := count + len(item)) > most:
            break
        waiting += item if isinstance(item, list | tuple) else item.values()
    return count


def json_excess(text: str) -> str | None:
    """Says which limit a JSON text is over, if any, without parsing it."""
    if not _excess(*_count_signs(text)):  # even with the signs inside strings
        return None
    return _excess(*count_json(text))


def count_json(text: str) -> tuple[int, int]:
    """The values below the top of a JSON text, and its lists and objects.

    An empty list or object counts as if it held one value.
    """
    text = text.replace("\\\\", "").replace('\\"', "")
    values = containers = in_string = 0
    for start in range(0, len(text), _BLOCK):
        parts = text[start : start + _BLOCK].split('"')
        more, opened = _count_signs("".join(parts[in_string::2]))
        values, containers = values + more, containers + opened
        in_string = (in_string + len(parts) - 1) % 2
    return values, containers


def _count_signs(text: str) -> tuple[int, int]:
    containers = text.count("[") + text.count("{")
    return containers + text.count(","), containers


def _excess(values: int, containers: int) -> str | None:
    if containers > JSON_CONTAINERS:
        return f"over {JSON_CONTAINERS:,} lists and objects"
    return f"over {JSON_VALUES:,} values" if values > JSON_VALUES else None
