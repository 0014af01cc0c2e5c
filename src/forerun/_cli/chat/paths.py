"""Files' names as they arrive in a command: typed, pasted, or dragged into the terminal."""

import contextlib
import os
import re
import shlex
from urllib.parse import unquote

from forerun._cli.inputs import typed_path


def unquoted(name: str) -> str:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        return name[1:-1]
    plain = re.sub(r"\\(.)", r"\1", name)
    return plain if _exists(plain) and not _exists(name) else name


def files_in(text: str) -> list[str]:
    """One name, which may have spaces; or several, quoted as for a shell."""
    whole = _from_uri(unquoted(text))
    if text and not _exists(whole):
        with contextlib.suppress(ValueError):  # a lone apostrophe
            names = [_from_uri(word) for word in shlex.split(text)]
            if names and _exists(names[0]):
                return names
    return [whole] if text else []


def _from_uri(name: str) -> str:
    local = re.fullmatch(r"file://(?:localhost)?(/.*)", name)
    return unquote(local[1], errors="surrogateescape") if local else name


def _exists(name: str) -> bool:
    return bool(name) and os.path.lexists(typed_path(name))
