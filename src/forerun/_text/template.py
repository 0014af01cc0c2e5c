"""Renders chat templates as transformers does, with the helpers that their authors rely on."""

import datetime
import functools
import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser

from forerun._errors import ForerunError, ModelError, SettingError
from forerun._text.dates import strftime
from forerun._text.sandbox import Sandbox, Watch, allowance, run
from forerun._text.vocabulary import BrokenTemplate

_LONGEST_SOURCE = 1 << 18  # characters; several times the longest known
_LONGEST_DATE_FORMAT = 256


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise SettingError(f"the model's chat template refuses these messages: {_brief(message)}")


def _now(format: str) -> str:
    if len(format) > _LONGEST_DATE_FORMAT:
        raise ValueError("the date's format is too long")
    return strftime(datetime.datetime.now(), format)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    allowance().require(allowance().extent(indent))
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    pieces, length = [], 0
    for piece in encoder.iterencode(value):
        pieces.append(piece)
        length += len(piece)
        allowance().require(length)
    return "".join(pieces)


def _brief(message: object) -> str:
    return " ".join(str(message)[:500].split())


def _broken(reason: object) -> ModelError:
    return ModelError(
        f"the model's chat template is broken ({_brief(reason)}); "
        "give a plain prompt (--raw) instead"
    )


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    if len(source) > _LONGEST_SOURCE:
        raise _broken(f"it has over {_LONGEST_SOURCE:,} characters")
    sandbox = Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, jinja2.ext.loopcontrols],
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    try:
        return sandbox.metered(source)
    except (jinja2.TemplateError, RecursionError, MemoryError, SyntaxError, ValueError) as error:
        raise _broken(error) from None


def render(source: str, variables: Mapping[str, Any], watch: Watch | None = None) -> str:
    if isinstance(source, BrokenTemplate):
        raise _broken(source)
    try:
        return run(_compile(source), variables, watch)
    except ForerunError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise SettingError(
            f"the model's chat template failed on these messages ({_brief(error)}); "
            "check their form"
        ) from None


def unread(source: str, names: Collection[str]) -> list[str]:
    """Those of the variables that a template, which has been rendered, never reads."""
    return [name for name in names if name not in _variables(source)]


@functools.lru_cache(maxsize=16)
def _variables(source: str) -> frozenset[str]:
    sandbox = _compile(source).environment
    # The analysis leaves out the globals, though a variable can replace one.
    return frozenset(
        (*jinja2.meta.find_undeclared_variables(sandbox.parse(source)), *sandbox.globals)
    )
