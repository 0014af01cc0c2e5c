"""How the arguments of a call are spelled. Readers, writers and grammars are made from this."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Literals(NamedTuple):
    """A way to spell JSON's values. Numbers, brackets, commas and colons are as in JSON.

    Where there are several spellings, each is read and the first is written.
    """

    quotes: tuple[str, ...]  # a string ends with the one that began it
    escapes: Literal["json", "python"] | None  # with None, a string is raw text
    bare_keys: bool  # whether an object's keys may go without quotes
    words: Mapping[str, bool | None]
    space: str  # written after a comma or a colon

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self.quotes[0]
            return json.dumps(value, ensure_ascii=False) if self.escapes else quote + value + quote
        if isinstance(value, dict):
            items = (
                f"{key if self.bare_keys else self.write(key)}:{self.space}{self.write(item)}"
                for key, item in value.items()
            )
            return "{" + f",{self.space}".join(items) + "}"
        if isinstance(value, list):
            return "[" + f",{self.space}".join(map(self.write, value)) + "]"
        words = (word for word, meaning in self.words.items() if meaning is value)
        return next(words, None) or json.dumps(value)


_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}

JSON_LITERALS = Literals(('"',), "json", False, _JSON_WORDS, " ")
_PYTHON_LITERALS = Literals(('"', "'"), "python", False, _PYTHON_WORDS | _JSON_WORDS, " ")
_GEMMA_LITERALS = Literals(('<|"|>',), None, True, _JSON_WORDS, "")


@dataclass(frozen=True, eq=False)
class Listed:
    """Arguments between brackets, with commas between them. White space may surround each part."""

    opening: str
    assign: str  # between a name and its value
    closing: str
    bare_names: bool  # whether the arguments' own names go without quotes
    literals: Literals

    def write(self, arguments: Mapping[str, Any]) -> str:
        literals = self.literals
        assign = self.assign + (literals.space if self.assign == ":" else "")
        items = (
            (name if self.bare_names else literals.write(name)) + assign + literals.write(value)
            for name, value in arguments.items()
        )
        return self.opening + f",{literals.space}".join(items) + self.closing


@dataclass(frozen=True, eq=False)
class Tagged:
    """Each argument between tags, as raw text whose type only the tool's schema tells.

    One new line at each end of a value belongs to the tags. A value ends only where the next
    argument or `closing` follows, so it may hold `after_value` itself. Models sometimes leave that
    tag out, and a new line then does as well. Values other than strings are in `literals`.
    """

    before_name: str
    after_name: str
    after_value: str
    closing: str
    literals: Literals

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = ""
        for name, value in arguments.items():
            text = value if isinstance(value, str) else self.literals.write(value)
            written += f"{self.before_name}{name}{self.after_name}\n{text}\n{self.after_value}\n"
        return written + self.closing


Notation = Listed | Tagged

JSON = Listed("{", ":", "}", False, JSON_LITERALS)
GEMMA = Listed("{", ":", "}", True, _GEMMA_LITERALS)
PYTHON = Listed("(", "=", ")", True, _PYTHON_LITERALS)
XML = Tagged(
    "<parameter=",
    ">",
    "</parameter>",
    "</function>",
    JSON_LITERALS._replace(words=_JSON_WORDS | _PYTHON_WORDS),  # as the templates print them
)
