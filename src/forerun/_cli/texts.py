"""The texts of `embed` and `rerank`, read as they come and never all held."""

import argparse
import codecs
import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from forerun import ForerunError, SettingError
from forerun._cli.attachments import MOST_BYTES
from forerun._cli.inputs import STDIN, not_text, opened, read_text_file, shown_name, stdin_is_piped
from forerun._cli.terminal import say
from forerun._system import with_wildcards_expanded, would_wait

_BLOCK_BYTES = 1 << 16


class Text(NamedTuple):
    text: str
    file: str | None = None
    line: int | None = None  # from 1

    def name(self, noun: str, index: int) -> str:
        if self.file is None:
            return f"{noun} {index + 1}"
        return f"line {self.line} of " * bool(self.line) + shown_name(self.file)


def add_text_flags(parser: argparse.ArgumentParser, noun: str) -> None:
    add = parser.add_argument
    add("texts", nargs="*", metavar=noun.upper(), help=f"each is one {noun}, so put it in quotes")
    add(
        "--file",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help=f"files with a {noun} on each line; - is standard input, which is the default",
    )
    add("--whole", action="store_true", help=f"take each file as one {noun}")


def files_named(arguments: argparse.Namespace, noun: str) -> list[str]:
    """Checks them, so that a wrong name costs no work."""
    files = [name for given in arguments.file for name in with_wildcards_expanded(given)]
    files = [STDIN if name == "/dev/stdin" else name for name in files]
    if STDIN in arguments.texts:
        if len(arguments.texts) > 1:
            raise SettingError("among other texts, give standard input as --file -")
        arguments.texts, files = [], [STDIN, *files]
    if not (files or arguments.texts):
        if not stdin_is_piped():
            raise SettingError(f"there is no {noun}; give some as arguments, --file or a pipe")
        files = [STDIN]
    if files.count(STDIN) > 1:
        raise SettingError("standard input can be read only once; give - in one place")
    if arguments.whole and not files:
        raise SettingError("--whole is for files; name them with --file")
    for name in files:
        # To open a named pipe and close it again would end its writer.
        if name != STDIN and not Path(name).is_fifo():
            with opened(name):
                pass
    if path := next(filter(os.path.isfile, arguments.texts), None):
        say(f"note: the model gets only the name {path}; --file reads a file")
    return files


def read_texts(given: Sequence[str], files: Sequence[str], *, whole: bool) -> Iterator[Text | None]:
    """None comes before each wait for a pipe, so that the texts so far need not wait too."""
    yield from map(Text, given)
    for name in files:
        if whole:
            yield Text(read_text_file(name, MOST_BYTES).removesuffix("\n"), name)
            continue
        number = 0
        with opened(name) as file:
            for line in _lines(file, name):
                number += line is not None
                yield None if line is None else Text(line, name, number)


def _lines(file: BinaryIO, name: str) -> Iterator[str | None]:
    """Bytes that are not UTF-8 become lone surrogates, so that the error can name their line."""
    decoder, pieces, size = None, list[str](), 0  # of a line that has not ended
    while True:
        if would_wait(file.fileno()):
            yield None
        data = cast(io.BufferedReader, file).read1(_BLOCK_BYTES)  # it leaves none in the buffer
        if decoder is None:
            encoding = json.detect_encoding(data[:4])
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            characters = codecs.getincrementaldecoder(encoding)(errors)
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError:
            raise not_text(name, binary=False) from None
        if "\0" in text:
            raise not_text(name, binary=True)
        *ends, rest = text.split("\n")
        for end in ends:
            yield "".join([*pieces, end]).lstrip("\ufeff")  # joined files have one in the middle
            pieces, size = [], 0
        pieces.append(rest)
        if (size := size + len(rest)) > MOST_BYTES:
            raise ForerunError(f"{shown_name(name)} has a line of over {MOST_BYTES:,} characters")
        if not data:
            yield from filter(None, ["".join(pieces).lstrip("\ufeff")])
            return
