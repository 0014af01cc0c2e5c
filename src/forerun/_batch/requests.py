"""What one request asks for, given the job that it is part of."""

import difflib
import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun import Request, SettingError, Settings
from forerun._batch.pictures import anchored, with_images
from forerun._batch.reading import Entry
from forerun._batch.splitting import LONGEST
from forerun._settings.generation import check_settings
from forerun._settings.options import resolve_options
from forerun._settings.sizes import json_excess

_KEYS = ("id", "prompt", "messages", "images", *Settings.__annotations__)
_SAMPLE_COUNTS = ("n", "num_samples")
_EXACT_IN_JSON = 2**53
_FORM = '{"prompt": "Hello"} or {"messages": [{"role": "user", "content": "Hello"}]}'
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides the answers, apart from the requests themselves."""

    model: str
    options: dict[str, Any]
    settings: dict[str, Any]  # without the seed; or the arguments of embed or rerank
    raw: bool
    system: str | None
    seed: int | None  # None until the job has been given one
    use: str = "completion"  # or "embedding" or "rerank"
    name: str = ""  # the model as the user named it, which a worker on Ray cannot tell
    folder: Path = Path()  # where a picture's relative path starts

    @property
    def in_flight(self) -> int:
        """How many requests to submit: two batches, so that a free place is filled at once."""
        return 2 * resolve_options(self.options).most_sequences

    def prompt(self, given: Any) -> Any:
        if isinstance(given, str):
            if not (given if self.raw else given.strip()):
                raise SettingError("the prompt is empty; give some text")
            if self.raw:
                return given
            given = [{"role": "user", "content": given}]
        if not (isinstance(given, list) and given and isinstance(given[0], dict)):
            return given  # token ids, or something that the model will refuse
        if self.raw:
            raise SettingError("messages need the chat template, which --raw turns off")
        if self.system is None or given[0].get("role") in ("system", "developer"):
            return given
        return [{"role": "system", "content": self.system}, *given]

    def seed_of(self, entry: Entry, fields: dict[str, Any]) -> Any:
        """Half-finished jobs depend on this rule, so it may not change."""
        if (own := fields.get("seed")) is not None:
            return whole_if_integer(own)
        digest = hashlib.sha256(f"{self.seed}:{entry.number}".encode()).digest()
        return int.from_bytes(digest[:8]) % _EXACT_IN_JSON

    def request(self, entry: Entry, fields: dict[str, Any]) -> Request:
        for key, value in fields.items():
            if key in _SAMPLE_COUNTS and value not in (None, 1):
                raise SettingError(
                    f"{key} is not supported in a batch; repeat the line, and each copy gets its "
                    "own seed"
                )
            if key not in _KEYS and key not in _SAMPLE_COUNTS:
                close = difflib.get_close_matches(key[:100], _KEYS, 1)
                hint = (
                    "keep your own data in id"
                    if {"prompt", "messages"} & {*fields}
                    else f"write {_FORM}"
                )
                hint = f"did you mean {close[0]!r}?" if close else hint
                raise SettingError(f"unknown key {key[:100]!r}; {hint}")
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if (prompt is None) == (messages is None):
            problem = "no prompt" if prompt is None else "both a prompt and messages"
            raise SettingError(f"the request has {problem}; write {_FORM}")
        if messages is not None and not (
            isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)
        ):
            raise SettingError('messages must be a list like [{"role": "user", "content": "Hi"}]')
        own = {
            key: whole_if_integer(fields[key]) for key in fields if key in Settings.__annotations__
        }
        settings = self.settings | check_settings(own | {"seed": self.seed_of(entry, fields)})
        if (images := fields.get("images")) not in (None, []):
            messages = with_images(prompt, images)
        return Request(
            self.prompt(anchored(messages, self.folder) if messages else prompt), **settings
        )


def parse(entry: Entry, *, bare: bool = False) -> dict[str, Any]:
    """A request's keys, always with an id. With `bare`, a string alone is a text."""
    if len(entry.text) > LONGEST:
        raise SettingError(f"the request has over {LONGEST:,} characters")
    if excess := json_excess(entry.text):
        raise SettingError(f"the request has {excess}")
    if not entry.text.isascii() and _SURROGATE.search(entry.text):
        raise SettingError("the request is not valid text; save the file as UTF-8")
    try:
        fields = _decoder.decode(entry.text)
    except json.JSONDecodeError as error:
        is_plain = bare and not entry.text.startswith(("{", "["))
        hint = "; --lines reads a plain text from each line" * is_plain
        raise SettingError(f"not valid JSON: {_explained(error)}{hint}") from None
    except SettingError:
        raise
    except (ValueError, RecursionError):
        raise SettingError("the request is nested too deeply, or has too long a number") from None
    if bare and isinstance(fields, str):
        fields = {"text": fields}
    if not isinstance(fields, dict):
        form = '{"text": "Hello"}' if bare else _FORM
        raise SettingError(f"the request is not a JSON object; write {form}")
    if fields.get("id") is None:
        fields["id"] = entry.number
    if not (_can_be_copied(fields["id"]) and _can_be_copied(fields.get("custom_id"))):
        raise SettingError("the id has a number that JSON cannot hold, or is nested too deeply")
    return fields


def _explained(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    problem = error.msg.removesuffix(" at")
    if after.startswith(("#", "//", "/*", "```")):
        problem = "delete the comment or code fence"
    elif before.endswith(",") and after.startswith(("}", "]")):
        problem = "delete the comma before the closing bracket"
    return f"{problem} at character {error.pos + 1} of the request"


def _can_be_copied(value: Any, depth: int = 32) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_can_be_copied(item, depth - 1) for item in items)
    return not isinstance(value, float) or math.isfinite(value)


def whole_if_integer(value: Any) -> Any:
    """Turns 64.0 into 64, since data frames write floats in an integer column that has gaps."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_JSON
    return int(value) if is_whole else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise SettingError(f"the key {key[:100]!r} is there twice; keep one")
        fields[key] = value
    return fields


_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
