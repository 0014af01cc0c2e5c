"""Takes a custom tool's text out of the arguments {"input": "..."}, while they arrive."""

import json
import re

from forerun._settings.structure import without_lone_surrogates

_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')  # the key may be spelt with escapes
# A string's start, up to an escape that is unfinished or is half of a pair.
_WHOLE_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
      | \\["\\/bfnrt]
      | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[0-9a-fA-F]{4} | (?=[^\\]|\\[^u]) )
      | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
    )*""",
    re.VERBOSE,
)


class CustomInput:
    def __init__(self) -> None:
        self._unread, self._is_open = "", False

    def read(self, piece: str) -> str:
        """What this piece of the arguments adds to the text."""
        self._unread += piece
        if not self._is_open:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._unread, self._is_open = self._unread[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return without_lone_surrogates(json.loads(f'"{whole[0]}"', strict=False))

    def rest(self) -> str:
        """Once the call is complete: arguments of any other form, as they are."""
        return "" if self._is_open else self._unread
