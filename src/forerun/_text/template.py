"""Renders chat templates in Jinja's sandbox, with the helpers that their authors rely on."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from forerun._errors import ForerunError, ModelError, SettingError

_LONGEST_PROMPT = 1 << 26  # characters; far beyond any context


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise SettingError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, *args: Any, **keywords: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    keywords |= dict(zip(("indent", "separators", "sort_keys"), args, strict=False))
    return json.dumps(value, ensure_ascii=ensure_ascii, **keywords)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise ModelError(
            f"the model's chat template is broken ({error}); give a plain prompt (--raw) instead"
        ) from None


def render(source: str, variables: Mapping[str, Any]) -> str:
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > _LONGEST_PROMPT:
                raise SettingError(f"the chat template made over {_LONGEST_PROMPT:,} characters")
    except ForerunError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise SettingError(
            f"the model's chat template failed on these messages ({error}); check their form"
        ) from None
    return "".join(pieces)
