"""The line editor: history, completion, and messages of several lines."""

import contextlib
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    NestedCompleter,
    PathCompleter,
    WordCompleter,
)
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from forerun._cli.choices import model_names
from forerun._system import is_terminal


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk, or bytes that are not text, must not end the chat.
        with contextlib.suppress(OSError, UnicodeError):
            super().store_string(string)


class _Commands(NestedCompleter):
    def __init__(self, commands: Collection[str], settings: Collection[str]) -> None:
        names, paths = WordCompleter(list(settings)), PathCompleter(expanduser=True)
        after: dict[str, Completer] = {"set": names, "unset": names}
        after |= dict.fromkeys(("save", "load", "file", "image"), paths)
        after["model"] = WordCompleter(model_names, ignore_case=True, sentence=True)
        super().__init__({f"/{name}": after.get(name) for name in commands})
        self._words = WordCompleter(list(self.options), sentence=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        # To NestedCompleter, the slash is no part of the first word.
        if " " in document.text_before_cursor:
            return super().get_completions(document, event)
        return self._words.get_completions(document, event)


def open_editor(
    commands: Collection[str], settings: Collection[str], history: Path | None
) -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("escape", "c-j")  # as Windows' console reports Ctrl-Enter
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        [("bold ansicyan", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        history=_History(history) if history else InMemoryHistory(),
        completer=_Commands(commands, settings),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_open_in_editor=True,
        enable_suspend=True,
        output=create_output(next(filter(is_terminal, (sys.stdout, sys.stderr)), None)),
    )
