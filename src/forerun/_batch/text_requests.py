"""What one request asks of an embedding model or a reranker, and the form of its record."""

import difflib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from forerun import SettingError
from forerun._api.uses import USES
from forerun._batch.requests import Recipe, whole_if_integer
from forerun._batch.vectors import vector_json, with_json
from forerun._events import Embedded, Ranked
from forerun._settings.fields import one_of

MOST_VECTORS = 2048  # in a record, as in OpenAI's API

_TEXT_KEYS = {
    "embedding": ("text", "input", "prompt"),
    "rerank": ("documents", "document", "text", "prompt"),
}
ARGUMENTS = {
    "embedding": ("dimensions", "prompt_name", "truncate"),
    "rerank": ("query", "truncate"),
}
_FORMS = {
    "embedding": '{"text": "Hello"}',
    "rerank": '{"query": "Who won?", "documents": ["We won.", "It rained."]}',
}
_OPENAI_KEYS = ("id", "custom_id", "method", "url", "body")
_OPENAI_URL = "/v1/embeddings"
_ENCODING = one_of("float", "base64")


class TextRequest(NamedTuple):
    texts: list[Any]  # each is a string or token ids
    key: str  # that they were under
    is_list: bool  # and so its record has lists
    arguments: dict[str, Any]  # for the runtime
    encoding: str

    def name(self, index: int) -> str:
        return f"{self.key}[{index}]" if self.is_list else f"the {self.key}"


def is_openai(fields: dict[str, Any]) -> bool:
    """Whether it is a line for OpenAI's Batch API, whose record then has that API's form."""
    return "custom_id" in fields or "body" in fields


def text_request(recipe: Recipe, fields: dict[str, Any]) -> TextRequest:
    use, others = recipe.use, ["id"]
    if is_openai(fields):
        fields, others = _body(use, fields), ["model", "user"]
    if "messages" in fields:
        noun = USES[use].noun
        raise SettingError(f"the model is {noun}, which cannot chat; write {_FORMS[use]}")
    others += ["encoding_format"] * (use == "embedding")
    _require_known(use, fields, (*_TEXT_KEYS[use], *ARGUMENTS[use], *others))
    given = {key: value for key, value in fields.items() if value is not None}
    if len(keys := [key for key in _TEXT_KEYS[use] if key in given]) != 1:
        problem = f"both {keys[0]} and {keys[1]}" if keys else f"no {_TEXT_KEYS[use][0]}"
        raise SettingError(f"the request has {problem}; write {_FORMS[use]}")
    key, value = keys[0], given[keys[0]]
    is_list = isinstance(value, list) and not (value and type(value[0]) is int)
    texts = [_text(item, key) for item in (value if is_list else [value])]
    if use == "embedding" and len(texts) > MOST_VECTORS:
        raise SettingError(f"{key} has over {MOST_VECTORS:,} texts; spread them over several lines")
    own = {name: whole_if_integer(given[name]) for name in ARGUMENTS[use] if name in given}
    arguments = recipe.settings | own
    if use == "rerank" and "query" not in arguments:
        raise SettingError(f"the request has no query; write {_FORMS[use]}, or give --query")
    encoding = _ENCODING.check("encoding_format", given.get("encoding_format", "float"))
    return TextRequest(texts, key, is_list, arguments, encoding)


def result_json(
    head: dict[str, Any], request: TextRequest, results: Sequence[Embedded | Ranked], recipe: Recipe
) -> str:
    values = [
        vector_json(each.vector, request.encoding)
        if isinstance(each, Embedded)
        else json.dumps(each.score)
        for each in results
    ]
    tokens, cut = sum(each.tokens for each in results), [each.truncated for each in results]
    head = head | {"tokens": tokens, "truncated": cut if request.is_list else cut[0]}
    if "custom_id" in head:
        return _openai_json(head, values, recipe.name)
    key = "embedding" if recipe.use == "embedding" else "score"
    if request.is_list:
        return with_json(json.dumps(head), f"{key}s", f"[{', '.join(values)}]")
    return with_json(json.dumps(head), key, values[0])


def error_json(head: dict[str, Any], message: str) -> str:
    if "custom_id" in head:
        error = {"code": "invalid_request", "message": message}
        return json.dumps(head | {"response": None, "error": error})
    return json.dumps(head | {"error": message})


def _openai_json(head: dict[str, Any], vectors: Sequence[str], model: str) -> str:
    data = (
        f'{{"object": "embedding", "index": {index}, "embedding": {vector}}}'
        for index, vector in enumerate(vectors)
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), head["tokens"])
    body = json.dumps({"object": "list", "model": model, "usage": usage})
    response = json.dumps({"status_code": 200, "request_id": f"line-{head['line']}"})
    response = with_json(response, "body", with_json(body, "data", f"[{', '.join(data)}]"))
    return with_json(json.dumps(head | {"error": None}), "response", response)


def _body(use: str, fields: dict[str, Any]) -> dict[str, Any]:
    if use != "embedding" or fields.get("url", _OPENAI_URL) != _OPENAI_URL:
        raise SettingError(
            f"of OpenAI's batch lines, only those for {_OPENAI_URL} are read, and by an embedding "
            f"model; write {_FORMS[use]}"
        )
    if not isinstance(body := fields.get("body"), dict) or fields.get("method", "POST") != "POST":
        raise SettingError('with custom_id, write "method": "POST", "body": {"input": "Hello"}')
    _require_known(use, fields, _OPENAI_KEYS)
    return body


def _text(item: Any, key: str) -> Any:
    match item:
        case str() | list():
            return item
        case {"text": str(text), **rest} if not rest:  # as rerank APIs have a document
            return text
    raise SettingError(f"{key} must be a string, token ids, or a list of either")


def _require_known(use: str, fields: Collection[str], known: Sequence[str]) -> None:
    for key in fields:
        if key not in known:
            close = difflib.get_close_matches(key[:100], known, 1)
            hint = f"write {_FORMS[use]}, and keep your own data in id"
            raise SettingError(
                f"unknown key {key[:100]!r} for {USES[use].noun}; "
                + (f"did you mean {close[0]!r}?" if close else hint)
            )
