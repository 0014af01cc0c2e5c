"""Puts one set of settings over another, such as flags over a preset."""

from collections.abc import Mapping
from typing import Any

from forerun._settings.structure import CONSTRAINTS


def overridden(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for a setting left out.

    An answer has one constraint at most, so naming any drops the default one, of whatever kind.
    """
    dropped = CONSTRAINTS if given.keys() & CONSTRAINTS else ()
    kept = {name: value for name, value in defaults.items() if name not in dropped}
    return kept | {name: value for name, value in given.items() if value is not None}
