"""Lengths of time, written as Ollama takes them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")


def parse_duration(given: str | float) -> float:
    """Seconds, from a number of them or a text such as "1h30m". A negative time is for ever."""
    if not isinstance(given, str):
        return math.inf if given < 0 or given > 2**53 else float(given)
    text = given.strip().removeprefix("-")
    text += "s" * bool(re.fullmatch(_NUMBER, text))
    if not text or _PART.sub("", text):
        raise ValueError(f"must be a time such as 90s, 10m or 1h30m, or -1, not {given[:100]!r}")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    return math.inf if seconds and "-" in given else seconds
