"""Decides about the fields that a schema does not declare.

Clients add fields faster than a server can follow, so most are let through. Those that were
probably meant to change the answer are refused.
"""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping

from pydantic import AliasChoices

from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import RequestBody

_LONG_NAME = 10  # letters, from which a name may be two of them off


def unknown_fields(body: RequestBody) -> list[str]:
    """The paths of the fields that are let through, in the body and in the objects within it."""
    found: dict[str, None] = {}
    for path, part in _objects(body, ""):
        for name in sift(type(part), part.model_extra or {}, path):
            found[re.sub(r"\[\d+\]", "[]", path) + name[:100]] = None
        _require_few(len(found))
    return list(found)


def sift(schema: type[RequestBody], given: Mapping[str, object], path: str = "") -> list[str]:
    """Those of one object's fields that are let through. Raises for the others."""
    declared = _declared(schema)
    names = [name for name in given if name not in declared and name not in schema.harmless]
    _require_few(len(names) - len(schema.lacking))
    unknown = []
    for name in names:
        param = path + name[:100]
        if lacking := schema.lacking.get(name):
            if given[name] not in (None, "", [], {}, *lacking.neutral):
                message = f"{param} is not supported here; {lacking.remedy}"
                raise ApiError(message, param, code="unsupported_parameter")
        elif meant := _near_miss(schema, name[:100]):
            message = f"unknown field {param!r}; did you mean {meant!r}?"
            raise ApiError(message, param, code="unknown_parameter")
        else:
            unknown.append(name)
    return unknown


def _objects(body: RequestBody, path: str) -> Iterator[tuple[str, RequestBody]]:
    yield path, body
    for name in type(body).model_fields:
        value = getattr(body, name)
        if isinstance(value, RequestBody):
            yield from _objects(value, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], RequestBody):
            for index, item in enumerate(value):
                yield from _objects(item, f"{path}{name}[{index}].")


@functools.cache
def _declared(schema: type[RequestBody]) -> dict[str, None]:
    names: list[object] = []
    for name, field in schema.model_fields.items():
        alias = field.validation_alias
        names += alias.choices if isinstance(alias, AliasChoices) else [alias or name]
    return dict.fromkeys(map(str, names))


@functools.lru_cache(maxsize=1024)
def _near_miss(schema: type[RequestBody], name: str) -> str | None:
    """The declared field that differs only in case and punctuation, or by a letter or two."""
    typed = _letters(name)

    def distance(field: str) -> int:
        meant = _letters(field)
        blocks = difflib.SequenceMatcher(None, typed, meant).get_matching_blocks()
        return max(len(typed), len(meant)) - sum(block.size for block in blocks)

    closest = min(_declared(schema), key=distance, default=None)
    allowed = (len(typed) > 2) + (len(typed) >= _LONG_NAME)
    return closest if closest and distance(closest) <= allowed else None


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _require_few(count: int) -> None:
    if count > limits.UNKNOWN_FIELDS:
        raise ApiError(
            f"the body has over {limits.UNKNOWN_FIELDS} unknown fields; /openapi.json lists the "
            "known ones",
            code="unknown_parameter",
        )
