"""Answers messages and carries out commands."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from forerun import ContextLengthError, ForerunError, Model, SettingError
from forerun._api.handle import RequestHandle
from forerun._api.model import runtime_of
from forerun._api.runtime import chat_ids
from forerun._cli.chat.conversation import Conversation, Message, text_of, with_answer
from forerun._cli.chat.keyboard import listening_for_stop
from forerun._cli.chat.saved import read_chat, write_chat
from forerun._cli.chat.screen import Screen, complain, note
from forerun._cli.chat.settings import SETTINGS, describe_setting, parse_setting, setting_named
from forerun._cli.report import counted, duration, generated, rate
from forerun._cli.terminal import say
from forerun._events import End, Event, chunk_of
from forerun._settings.structure import CONSTRAINTS

# A path such as /etc/hosts, or a comment such as // or /*, starts an ordinary message.
_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_NAME_END = re.compile(r"\s+=\s+|=\s*|\s+")  # in `/set stop ===`, the signs are the value
_ALIASES = {"?": "help", "quit": "exit", "bye": "exit", "clear": "reset"}
_KEYS = """\
Enter sends; Alt-Enter starts a new line. A paste of several lines stays one message.
Up and Down recall what you typed, Ctrl-R searches it, and Tab completes commands.
Ctrl-C stops an answer and keeps the conversation.
To send a message that looks like a command, start it with a space."""


class Session:
    """A message or a command that fails leaves the conversation as it was."""

    def __init__(
        self,
        model: Model,
        conversation: Conversation,
        settings: dict[str, Any],
        screen: Screen,
        *,
        typed: bool,
        quiet: bool,
    ) -> None:
        self._runtime = runtime_of(model)
        self._conversation, self._settings = conversation, settings
        self._screen, self._typed, self._quiet = screen, typed, quiet
        self._room = model.info.context
        self._unanswered: str | None = None  # a message that got no answer, for /retry
        self._file: str | None = None
        self._leaving = False

    def follow(self, lines: Iterable[str]) -> bool:
        """Returns whether every line succeeded."""
        succeeded = True
        for line in lines:
            try:
                if command := _COMMAND.fullmatch(line):
                    self._obey(command[1], (command[2] or "").strip())
                elif line.strip():
                    self._send(line[1:] if line.startswith(" /") else line)
            except ForerunError as error:
                complain(("" if self._typed else "forerun: ") + " ".join(str(error).split()))
                succeeded = False
            except KeyboardInterrupt:
                if not self._typed:
                    raise
                note("\nStopped.")
            if self._leaving:
                break
        return succeeded

    def resume(self, file: str) -> None:
        """Reports on the conversation just loaded from this file, and shows how it ended."""
        self._file, messages = file, self._conversation.messages
        note(f"Loaded {counted(len(messages), 'message')} from {file}.")
        for message in messages[-2:] if self._typed else ():
            text = " ".join(text_of(message).split())
            note(f"{message['role']}: {text[:200]}{'...' if text[200:] else ''}")

    def _obey(self, word: str, argument: str) -> None:
        name = _ALIASES.get(word.lower(), word.lower())
        if name not in COMMANDS:
            close = difflib.get_close_matches(name, COMMANDS, 1)
            hint = f"did you mean /{close[0]}?" if close else "/help lists them"
            raise SettingError(f"there is no command /{word}; {hint}")
        command = COMMANDS[name]
        if argument and not command.argument:
            raise SettingError(f"/{name} takes nothing after it")
        command.run(*((self, argument) if command.argument else (self,)))

    def _send(self, text: str) -> None:
        self._unanswered = text
        self._answer([*self._conversation.messages, {"role": "user", "content": text}])

    def _answer(self, messages: list[Message]) -> None:
        """These messages and their answer become the conversation, once there is some answer.

        If the last one is an assistant's, the answer goes on from it.
        """
        asked = Conversation(messages, self._conversation.dropped)
        events: list[Event] = []
        try:
            with self._request(asked).warn_of_notes() as handle:
                if more := asked.dropped - self._conversation.dropped:
                    note(
                        f"The context is full: dropped the oldest {counted(more, 'turn')} "
                        "from what the model sees. /save still writes them all."
                    )
                with (
                    listening_for_stop(handle.cancel) if self._typed else contextlib.nullcontext(),
                    self._screen.answer(verbatim=bool(self._settings.keys() & CONSTRAINTS)) as show,
                ):
                    for update in handle.stream():
                        events += update.events
                        if (chunk := chunk_of(update.events)).tokens:
                            show(chunk.reasoning, chunk.text)
        finally:
            said = chunk_of(events)
            if said.finish_reason or said.text:
                answered = with_answer(messages, said.reasoning, said.text)
                self._replace(Conversation(answered, asked.dropped))
        if events and isinstance(end := events[-1], End):
            self._report(end)
        elif said.text:
            note("Stopped. The answer so far is kept.")
        else:
            note("Stopped before any answer. /retry asks again.")

    def _request(self, asked: Conversation) -> RequestHandle:
        """Drops old turns from `asked` until it fits, and makes the request for its answer."""
        continues = asked.messages[-1]["role"] == "assistant"
        settings = self._settings | {"continue_final_message": continues}

        def count(messages: list[Message]) -> int:
            runtime = self._runtime
            try:
                return len(chat_ids(runtime.vocabulary, messages, settings, runtime.room))
            except ContextLengthError:  # far too long to be worth counting
                return self._room + 1

        while True:
            asked.fit(count, self._room, self._settings.get("max_tokens"))
            try:
                return self._runtime.generation([asked.prompt()], settings)
            except ContextLengthError as error:
                if error.context >= self._room:
                    raise
                self._room = error.context  # the KV cache holds less than the context

    def _report(self, end: End) -> None:
        stats = end.stats
        used = stats.prompt_tokens + stats.generated_tokens
        if end.cause == "max_tokens":
            note("Cut short by max_tokens.")
        elif end.cause == "context_full":
            self._room = min(self._room, used)
            note("Cut short: the context is full.")
        if not self._quiet:
            note(
                f"{generated(stats)}{rate(stats.decode_tps)}, first in "
                f"{duration(stats.ttft_ms)}, context {used / self._room:.0%}, seed {end.seed}"
            )

    def _replace(self, conversation: Conversation) -> None:
        self._conversation, self._unanswered = conversation, None

    def _file_named(self, command: str, name: str) -> str:
        if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
            return name[1:-1]
        if not (file := name or self._file):
            raise SettingError(f"/{command} needs a file, as in /{command} chat.json")
        return file

    def system(self, text: str) -> None:
        if text:
            self._conversation.system = text
            note("The system message is set.")
        else:
            say(self._conversation.system or "There is no system message; /system TEXT sets one.")

    def set(self, text: str) -> None:
        if not text:
            say("\n".join(describe_setting(name, self._settings) for name in SETTINGS))
            return
        word, *value = _NAME_END.split(text, maxsplit=1)
        name = setting_named(word)
        if value:
            self._settings[name] = parse_setting(name, value[0])
            note(describe_setting(name, self._settings))
        else:
            say(f"{describe_setting(name, self._settings)}\n{SETTINGS[name]['help']}")

    def unset(self, word: str) -> None:
        if not word:
            raise SettingError("/unset needs a name, as in /unset temperature or /unset system")
        if word == "system":
            self._conversation.system = None
            note("There is no system message now.")
        else:
            self._settings.pop(name := setting_named(word), None)
            note(describe_setting(name, self._settings))

    def retry(self) -> None:
        if self._unanswered is not None:
            self._send(self._unanswered)
            return
        if self._settings.get("continue_final_message"):
            self.go_on()
            return
        if not (starts := self._conversation.turn_starts):
            raise SettingError("there is nothing to retry; send a message first")
        if "seed" in self._settings:
            note("One seed gives one text; /unset seed lets the answer vary.")
        self._answer(self._conversation.messages[: starts[-1] + 1])

    def go_on(self) -> None:
        messages = self._conversation.messages
        if not messages or messages[-1]["role"] != "assistant":
            raise SettingError("there is no answer to go on with; send a message first")
        if constraints := self._settings.keys() & CONSTRAINTS:
            raise SettingError(
                f"{min(constraints)} would start afresh in the middle of the answer; "
                "/unset it, or raise max_tokens and /retry"
            )
        self._answer(messages)

    def reset(self) -> None:
        system = self._conversation.system
        self._replace(Conversation())
        self._conversation.system, self._file = system, None
        note("A new conversation" + (", with the same system message." if system else "."))

    def save(self, name: str) -> None:
        file, messages = self._file_named("save", name), self._conversation.messages
        if not messages:  # most likely a slip for /load
            raise SettingError("there is nothing to save yet; /load opens a saved chat")
        write_chat(file, messages)
        self._file = file
        note(f"Saved {counted(len(messages), 'message')} to {file}.")

    def load(self, name: str) -> None:
        file = self._file_named("load", name)
        self._replace(Conversation(read_chat(file)))
        self.resume(file)

    def help(self) -> None:
        for name, command in COMMANDS.items():
            say(f"{f'/{name} {command.argument}':<21}{command.summary}")
        say("\n" + _KEYS)

    def exit(self) -> None:
        self._leaving = True


class Command(NamedTuple):
    run: Callable[..., None]
    argument: str
    summary: str


COMMANDS = {
    "system": Command(Session.system, "[TEXT]", "set the system message, or show it"),
    "set": Command(Session.set, "[NAME [VALUE]]", "change a setting, explain one, or list them"),
    "unset": Command(Session.unset, "NAME", "put a setting, or `system`, back to its default"),
    "retry": Command(Session.retry, "", "answer the last message again"),
    "continue": Command(Session.go_on, "", "go on with the last answer from where it stopped"),
    "reset": Command(Session.reset, "", "start afresh, keeping the system message and settings"),
    "save": Command(Session.save, "[FILE]", "write the whole conversation as JSON"),
    "load": Command(Session.load, "FILE", "go on with a saved conversation"),
    "help": Command(Session.help, "", "show this"),
    "exit": Command(Session.exit, "", "leave; so does Ctrl-D"),
}
