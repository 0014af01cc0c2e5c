"""The patterns of string formats. Any other format only describes, as JSON Schema has it."""

_HEX = "[0-9a-fA-F]"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_SECOND, _OFFSET = r":[0-5]\d(\.\d{1,9})?", f"([zZ]|[+-]{_MINUTE})"
_ANY_TIME = f"{_MINUTE}({_SECOND})?{_OFFSET}?"
_SECONDS = r"\d+(\.\d+)?S"
_HOURS = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "({})".format(
    "|".join(
        [
            f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
            *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)),
            *(f"{_groups(n)}::({_GROUP}:){{0,{5 - n}}}{_IPV4}" for n in range(6)),
        ]
    )
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_character(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_character(':')}*@)?(\[{_IPV6}\]|{_uri_character('')}*)(:\d*)?"
_PATH, _QUERY = _uri_character(":@/"), _uri_character(":@/?")


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": f"{_MINUTE}{_SECOND}{_OFFSET}?",  # pydantic and zod mean one with no offset
    "date-time": f"{_DATE}[tT]{_MINUTE}{_SECOND}{_OFFSET}",
    "duration": rf"-?P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": (
        rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//{_AUTHORITY}(/{_PATH}*)?|/?({_uri_character(':@')}{_PATH}*)?)"
        rf"(\?{_QUERY}*)?(#{_QUERY}*)?"
    ),
    "uuid": _uuid(_HEX, _HEX),
    # The rest are pydantic's.
    **{f"uuid{n}": _uuid(str(n), "[89abAB]") for n in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}(==|[a-zA-Z0-9+/]=))?",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
# With what programs take, though the standards do not: local times, and letters beyond ASCII.
WIDE_FORMATS = {name: FORMATS[name] for name in FORMATS.keys() - {"email", "hostname", "uri"}}
WIDE_FORMATS |= {"time": _ANY_TIME, "date-time": f"{_DATE}[tT ]{_ANY_TIME}"}
