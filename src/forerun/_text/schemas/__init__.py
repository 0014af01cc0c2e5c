"""Turns JSON Schemas into llguidance's grammars.

llguidance's own compiler fixes the order of properties, knows only JSON, and allows few escapes.
Here `keywords` checks a schema, `shapes` works out the values that it allows, and `values` writes
their rules with the terminals of `syntax`.
"""

from forerun._text.schemas.keywords import Unsupported
from forerun._text.schemas.parts import (
    Part,
    arguments_part,
    arguments_schema,
    llguidance_part,
    schema_part,
)
from forerun._text.schemas.trials import PARSER_LIMITS

__all__ = [
    "PARSER_LIMITS",
    "Part",
    "Unsupported",
    "arguments_part",
    "arguments_schema",
    "llguidance_part",
    "schema_part",
]
