"""Files' names as they arrive in a command: typed, pasted, or dragged into the terminal."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import unquote

from forerun._cli.inputs import typed_path
from forerun._system import shell_words, without_escapes


def unquoted(name: str) -> str:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    name = name[2:] if name.startswith("& '") else name  # as an editor does for PowerShell
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        return name[1:-1]
    plain = without_escapes(name)
    return plain if _exists(plain) and not _exists(name) else name


def files_in(text: str) -> list[str]:
    """One name, which may have spaces; or several, quoted as for a shell."""
    whole = _from_uri(unquoted(text))
    if text and not _exists(whole):
        with contextlib.suppress(ValueError):  # a lone apostrophe
            names = [_from_uri(word) for word in shell_words(text)]
            if names and _exists(names[0]):
                return names
    return [whole] if text else []


def _from_uri(name: str) -> str:
    if not (local := re.fullmatch(r"file://(?:localhost)?(/.*)", name)):
        return name
    path = unquote(local[1], errors="surrogateescape")
    return path[1:] if Path(path[1:]).drive else path  # file:///C:/


def _exists(name: str) -> bool:
    return bool(name) and os.path.lexists(typed_path(name))
