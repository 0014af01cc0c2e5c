"""Reads a request's body within the limits, checks it, and says which field is at fault."""

import asyncio
import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from forerun._errors import ContextLengthError, ForerunError, setting_at_fault
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.fields import ModelRequest, RequestBody
from forerun._server.raw_body import STAND_IN, RawBody
from forerun._server.unknown_fields import sift
from forerun._settings.sizes import json_excess

_CONTAINERS = (dict, list)

Body = TypeVar("Body", bound=ModelRequest)


async def read_body(request: Request, schema: type[Body], hold: Callable[[int], None]) -> RawBody:
    """`hold` is told the size so far, and may refuse it."""
    size = int(request.headers.get("content-length", 0))
    body = RawBody(size, takes_pictures=schema.takes_pictures)
    deadline = asyncio.get_running_loop().time() + limits.BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for piece in request.stream():
                body.add(piece)
                hold(len(body.data))
                if body.is_large:
                    timeout.reschedule(deadline + len(body.data) / limits.SLOWEST_UPLOAD)
    except (TimeoutError, ClientDisconnect):
        message = f"the body did not arrive whole within {limits.BODY_SECONDS:g} s; send it again"
        raise ApiError(message, status=408, headers={"Connection": "close"}) from None
    return body


def parse_body(raw: RawBody, schema: type[Body]) -> Body:
    try:
        given = _parsed(raw)
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object")
        _check_contents(given, schema.chat_fields)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeError:
        raise ApiError("the body has text that is not valid Unicode; use UTF-8") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON ({error})") from None
    sift(schema, given)  # first, since a typo also makes a field missing
    try:
        body = schema.model_validate(given)
    except ValidationError as error:
        raise _explain(error, given) from None
    if raw.is_large:  # what looked like a picture may stand where only text can
        raw.require_little_text(sum(map(len, body.pictures())))
    return body


def blame_body(error: ForerunError, schema: type[RequestBody]) -> ApiError:
    """The 400 for an error that was raised while a request was prepared, before any work began."""
    if isinstance(error, ContextLengthError):
        return ApiError(str(error), schema.field_for("prompt"), code="context_length_exceeded")
    setting = setting_at_fault(error)
    return ApiError(str(error), setting and schema.field_for(setting))


def _parsed(raw: RawBody) -> Any:
    data, pictures = raw.split()
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    if excess := json_excess(text):
        raise ApiError(f"the body has {excess}; send less", code="request_too_large")

    def constant(name: str) -> str:
        """One of the client's own is one too many, wherever it stands."""
        if name != STAND_IN or (picture := next(pictures, None)) is None:
            raise ValueError(f"{name} is not a number")
        return picture

    given = json.loads(text, parse_constant=constant)
    if next(pictures, None):
        raise ValueError("a quote is out of place")
    return given


def _too_deep() -> ApiError:
    return ApiError(f"the body is nested more than {limits.JSON_DEPTH} deep; flatten it")


def _check_contents(given: dict[str, Any], chat_fields: tuple[str, ...]) -> None:
    """Half a character is refused, except in a chat, where clients cut text at any place."""
    others = dict(given)
    _check_fields([others.pop(key, None) for key in chat_fields], is_chat=True)
    _check_fields(others, is_chat=False)


def _check_fields(fields: list[Any] | dict[str, Any], *, is_chat: bool) -> None:
    """Goes a level at a time, so that a list of one kind of item needs no loop in Python."""
    level: list[Any] = [fields]
    for _ in range(limits.JSON_DEPTH):
        values = (value.values() for value in level if type(value) is dict)
        items = list(itertools.chain.from_iterable(itertools.chain(level, values)))
        kinds = set(map(type, items))
        if str in kinds and not is_chat:  # encoding fails on a lone surrogate
            "".join([item for item in items if type(item) is str and not item.isascii()]).encode()
        if kinds.isdisjoint(_CONTAINERS):
            return
        level = [item for item in items if type(item) in _CONTAINERS]
    raise _too_deep()


def _explain(error: ValidationError, given: dict[str, Any]) -> ApiError:
    """Each member of a union reports its own error. The deepest one is the most useful."""
    problems = error.errors(include_url=False, include_input=False)
    places = [_place(problem["loc"], given, problem["type"] == "missing") for problem in problems]
    first = max((place for place in places if place[:1] == places[0][:1]), key=len)
    here = [problem for problem, place in zip(problems, places, strict=True) if place == first]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in first)[1:]
    if here[0]["type"] == "missing":
        return ApiError(f"{param} is required", param, code="missing_required_parameter")
    complaints = dict.fromkeys(problem["msg"].removeprefix("Value error, ") for problem in here)
    text = ", or ".join(complaint[0].lower() + complaint[1:] for complaint in complaints)
    return ApiError(f"{param}: {text}" if param else text, param or None)


def _place(location: tuple[int | str, ...], value: Any, missing: bool) -> list[int | str]:
    """The keys and indexes in a location, without the names of a union's members."""
    place = []
    for step in location[: -1 if missing else None]:
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_index or (isinstance(value, dict) and step in value):
            place.append(step)
            value = value[step]
    return [*place, location[-1]] if missing else place
