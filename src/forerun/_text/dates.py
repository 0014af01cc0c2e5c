"""Dates for chat templates, which expect GNU's strftime. A prompt is the same on every system."""

import datetime
import re

_DIRECTIVE = re.compile(r"%([-_0^#]*)(\d{0,3})[EO]?(.?)", re.DOTALL)
_DIGITS = dict.fromkeys("CdegHIklMmSUVWy", 2) | {"u": 1, "w": 1, "j": 3, "G": 4, "Y": 4}
_ALIASES = {"e": "d", "k": "H", "l": "I", "h": "b", "P": "p"}
_COMPOSITES = {
    "c": "%a %b %e %H:%M:%S %Y",
    "D": "%m/%d/%y",
    "F": "%Y-%m-%d",
    "n": "\n",
    "R": "%H:%M",
    "r": "%I:%M:%S %p",
    "T": "%H:%M:%S",
    "t": "\t",
    "X": "%H:%M:%S",
    "x": "%m/%d/%y",
}


def strftime(moment: datetime.datetime, format: str) -> str:
    """The system gets only the bare directives of the C standard: Windows refuses %-d."""

    def expand(match: re.Match[str]) -> str:
        flags, width, letter = match.groups()
        plain = f"%{_ALIASES.get(letter, letter)}"
        padding = re.sub(r"[\^#]", "", flags)[-1:]
        if letter in _DIGITS:
            digits = str(int(moment.strftime(plain)))
            padding = padding or ("_" if letter in "ekl" else "0")
            least = max(int(width or 0), 0 if padding == "-" else _DIGITS[letter])
            return digits.rjust(least, "0" if padding == "0" else " ")
        if letter in _COMPOSITES:
            text = strftime(moment, _COMPOSITES[letter])
        elif letter == "s":
            text = str(int(moment.timestamp()))
        elif letter and letter in "AaBbhPpfZz%":
            text = moment.strftime(plain)
        else:
            return match[0]
        if letter == "P" or (letter == "p" and "#" in flags):
            text = text.lower()
        elif "^" in flags or ("#" in flags and letter in "AaBbh"):
            text = text.upper()
        return text.rjust(int(width or 0), "0" if padding == "0" else " ")

    return _DIRECTIVE.sub(expand, format)
