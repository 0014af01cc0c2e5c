"""Showing answers as plain text, and everything that is said about them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Protocol, TextIO

from forerun._cli.terminal import printable, say, write_text
from forerun._system import takes_escapes

Show = Callable[[str, str], None]  # takes what is new of the reasoning and of the text


class Screen(Protocol):
    def answer(self, *, verbatim: bool) -> contextlib.AbstractContextManager[Show]:
        """Leaves the cursor at the start of a line. A verbatim answer is not Markdown."""


class PlainScreen:
    """Only the answer's text goes to standard output."""

    @contextlib.contextmanager
    def answer(self, *, verbatim: bool) -> Iterator[Show]:
        thinking = False

        def end_reasoning() -> None:
            nonlocal thinking
            if thinking:
                say("")
            thinking = False

        def show(reasoning: str, text: str) -> None:
            nonlocal thinking
            if reasoning:
                thinking = True
                note(reasoning, end="")
            if text:
                end_reasoning()
                write_text(text)

        try:
            yield show
        finally:
            end_reasoning()
            write_text("\n")


def open_screen(*, markdown: bool) -> Screen:
    if not (markdown and _is_capable(sys.stdout)):
        return PlainScreen()
    from forerun._cli.chat.markdown import MarkdownScreen  # rich is slow to import

    return MarkdownScreen()


def note(message: str, end: str = "\n") -> None:
    _say_in_style("2", message, end)


def complain(message: str) -> None:
    _say_in_style("1" if os.environ.get("NO_COLOR") else "31", message, "\n")


def _say_in_style(code: str, message: str, end: str) -> None:
    text = printable(message)
    if text and _is_capable(sys.stderr):
        text = f"\x1b[{code}m{text}\x1b[0m"
    with contextlib.suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def _is_capable(file: TextIO) -> bool:
    return takes_escapes(file) and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
