"""Text files and pictures that go to the model with a message."""

import argparse
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from forerun._cli.inputs import IsPicture, read_bytes, read_text_file, shown_name
from forerun._cli.terminal import say
from forerun._formats import pictures
from forerun._settings.structure import without_lone_surrogates
from forerun._system import with_wildcards_expanded, without_escapes

MOST_BYTES = 2**26  # many times what the longest context of any model holds

Part = dict[str, Any]

_PICTURE_ENDING = re.compile(r"(?i)\.(png|jpe?g|webp|gif|bmp|tiff?|avif)\b")
_LONGEST_SEARCHED = 4096  # characters; a longer text was pasted, not typed
_WORD = re.compile(r"""'((?:/|\w:\\)[^']+)'|"([^"]+\.\w+)"|((?:\\.|\S)+)""")


class Attachment(NamedTuple):
    name: str  # as the user gave it
    text: str = ""
    picture: Part | None = None  # it holds the file's content, so a saved chat needs no path

    def framed(self) -> str:
        """Its name, then a Markdown code block whose fence nothing in the text can close."""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("```+", self.text))])
        return f"{self.name}:\n{fence}\n{self.text}\n{fence}"


class PictureName(str):
    """A value of --image. These share a list with those of --file, which keeps their order."""


def add_attachment_flags(parser: argparse.ArgumentParser, how: str) -> None:
    for flag, kind, what in (("--file", str, "a text file"), ("--image", PictureName, "a picture")):
        parser.add_argument(
            flag,
            dest="file",
            action="extend",
            type=functools.partial(_names, kind),
            default=[],
            metavar="FILE",
            help=f"attach {what}{how}; may be repeated",
        )


def _names(kind: type[str], pattern: str) -> list[str]:
    return list(map(kind, with_wildcards_expanded(pattern)))


def read_attachment(file: str, name: str | None = None) -> Attachment:
    """A picture is known by its content. Of a text, the newline that ends it is dropped."""
    name = without_lone_surrogates(name or shown_name(file))
    if isinstance(file, PictureName):
        return attached_picture(read_bytes(file, pictures.MOST_BYTES), name)
    try:
        text = read_text_file(file, MOST_BYTES).removesuffix("\n")
    except IsPicture as found:
        return attached_picture(found.data, name)
    if not text.strip():
        say(f"note: {name} is empty")
    return Attachment(name, text)


def attached_picture(data: bytes, name: str) -> Attachment:
    return Attachment(name, picture=pictures.picture_part(data, name))


def message_with(
    attachments: Sequence[Attachment], *texts: str, framed: bool = True
) -> str | list[Part]:
    """Pictures, then files, then the rest: another question about them finds them in the cache."""
    files = (file.framed() if framed else file.text for file in attachments if not file.picture)
    text = "\n\n".join(filter(None, [*files, *texts]))
    parts = [attachment.picture for attachment in attachments if attachment.picture]
    return parts + [{"type": "text", "text": text}] * bool(text) if parts else text


def picture_named_in(text: str) -> str | None:
    """The path of a picture among the words. ollama would attach it, but here words stay words."""
    for match in _WORD.finditer(text if len(text) <= _LONGEST_SEARCHED else ""):
        word = match[1] or match[2] or without_escapes(match[3]).strip("()'`,;:?!")
        if _PICTURE_ENDING.search(word) and pictures.is_picture_file(word := word.rstrip(".")):
            return word
    return None
