"""Markdown on a terminal, as it is being written.

Finished blocks are printed once and scroll away like any text. Only the last is redrawn.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from forerun._cli.chat.screen import Show
from forerun._cli.terminal import printable

_FRAME_SECONDS = 0.05
_DRAWING_SHARE = 0.1  # drawing holds the GIL and a core, both of which the engine wants

# rich would leave out HTML, the addresses of images, and the definitions of links.
_PARSER = MarkdownIt("js-default").disable(["image", "reference"])
# No backgrounds, so that it suits light and dark terminals alike.
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})

Line = list[Segment]


class _Code(CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = self.text.plain.rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_light", word_wrap=True)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"  # rather than cut a long word short
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # models mean their line breaks, as in a poem
                    child.type = "hardbreak"


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    # An unfinished line may still join the block before it: "2" may become a list's next item.
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    last = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:last]), "\n".join(lines[last:])


class _Answer:
    def __init__(self, live: Live, verbatim: bool) -> None:
        self._live, self._console, self._verbatim = live, live.console, verbatim
        self._open = ""  # not yet printed for good
        self._thinking = False
        self._gap: list[Line] = []  # goes before the next block
        self._next_frame = 0.0

    def show(self, reasoning: str, text: str) -> None:
        for thinking, new in ((True, reasoning), (False, text)):
            if new:
                if thinking != self._thinking:
                    self.finish()
                self._thinking = thinking
                self._open += printable(new)
        if self._open.strip() and (began := time.perf_counter()) >= self._next_frame:
            self._draw()
            spent = time.perf_counter() - began
            self._next_frame = began + max(_FRAME_SECONDS, spent / _DRAWING_SHARE)

    def finish(self) -> None:
        text, self._open = self._open, ""
        self._live.update("")
        self._print(self._settle(text))

    def _draw(self) -> None:
        finished = ""
        if not (self._thinking or self._verbatim):
            finished, self._open = split_finished(self._open)
        settled = self._settle(finished)
        # What has scrolled off cannot be redrawn, so a tall block shows its end until it is whole.
        tail = self._lines(self._open)[-max(1, self._console.height - 2) :]
        pieces = [piece for line in tail for piece in (Segment.line(), *line)]
        self._live.update(SegmentLines([pieces[1:]]), refresh=not settled)
        self._print(settled)

    def _settle(self, text: str) -> list[Line]:
        lines = self._lines(text)
        if lines:
            self._gap = [[]]
        return lines

    def _print(self, lines: list[Line]) -> None:
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True))

    def _lines(self, text: str) -> list[Line]:
        shown: RenderableType
        if self._thinking or self._verbatim:
            shown = Text(text, style="dim" if self._thinking else "")
        else:
            shown = _Markdown(text)
        lines = [_tidied(line) for line in self._console.render_lines(shown, pad=False)]
        filled = [number for number, line in enumerate(lines) if line]
        return self._gap + lines[filled[0] : filled[-1] + 1] if filled else []


def _tidied(line: Line) -> Line:
    """Removes rich's padding, and control characters, which Markdown can spell as `&#12;`."""
    line = [Segment(printable(piece.text), piece.style) for piece in line]
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []


class MarkdownScreen:
    def __init__(self) -> None:
        self._console = Console(theme=_THEME, force_terminal=True, force_interactive=True)

    @contextlib.contextmanager
    def answer(self, *, verbatim: bool) -> Iterator[Show]:
        self._console.line()
        with Live(
            Text("...", style="dim"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as live:
            live.refresh()
            answer = _Answer(live, verbatim)
            try:
                yield answer.show
            finally:
                answer.finish()
        self._console.line()
