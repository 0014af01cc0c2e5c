"""Tries a terminal on llguidance by itself, so that it cannot fail a whole grammar later."""

import json
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Verdict = Literal["fine", "empty", "costly"]

# For LLParserLimits. The defaults are too low for the largest schemas that are accepted.
PARSER_LIMITS: dict[str, Any] = {
    "max_items_in_row": 50_000,
    "step_max_items": 2_000_000,
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 20_000_000,
    "max_lexer_states": 1_000_000,
    "max_grammar_size": 5_000_000,
}
_FUEL = 500_000  # llguidance's measure of work: some tens of milliseconds


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


@lru_cache(512)
def try_grammar(grammar: str) -> Verdict:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(initial_lexer_fuel=_FUEL, step_lexer_fuel=_FUEL, verbose_errors=False)
    matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return "fine"
    return "empty" if matcher.get_error().startswith(("NoExtension", "Unsatisfiable")) else "costly"


def try_multiples(schema: dict[str, Any]) -> Verdict:
    return try_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
