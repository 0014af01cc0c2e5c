"""Reading text files, and errors that say what is wrong."""

import json
import re
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.handles import ModelFiles

# json.detect_encoding goes by a byte-order mark, or by a first character that is ASCII. Unmarked
# UTF-16 in another script has neither, so it is shown from its first space or punctuation on.
_BEFORE_ASCII = re.compile(
    rb"(?s)(?![\xfe\xff]|\0\0|[!-~]+ [!-~])(..)*?(?=[\n\r !,.:?]\0|\0[\n\r !,.:?])|"
)


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8, -16 or -32, with any line ends. Raises UnicodeError."""
    encoding = json.detect_encoding(_BEFORE_ASCII.sub(b"", data[:516], 1))
    text = data.decode(encoding).lstrip("\ufeff")  # some tools add a second byte-order mark
    return text.replace("\r\n", "\n").replace("\r", "\n")


def damaged(path: Path, problem: str) -> ModelError:
    return ModelError(f"{path} is damaged: {problem}; download or copy it again")


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{path} is truncated: it has {size:,} bytes but needs at least {needed:,}; "
        "download or copy it again"
    )


def shown_bytes(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> power:
            size = count / 2**power
            return f"{size:.1f} {unit}" if size < 100 else f"{size:,.0f} {unit}"
    return f"{count} B"


def read_text(path: Path, files: ModelFiles | None = None) -> str:
    file = (files or ModelFiles()).open(path)
    try:
        return decode_text(file.read(0, file.size))
    except UnicodeError:
        raise ModelError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def read_json(
    path: Path, files: ModelFiles | None = None, *, optional: bool = False
) -> dict[str, Any]:
    """A file's JSON object. An optional file that is absent reads as an empty one."""
    files = files or ModelFiles()
    if optional and not files.exists(path):
        return {}
    try:
        value = json.loads(text := read_text(path, files))
        if re.search(r"\\u[dD][89a-fA-F]", text):
            # JSON escapes can make lone surrogates, which later code could not encode.
            value = json.loads(
                re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
            )
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); mend or replace it") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object; mend or replace it")
    return value
