"""Answers messages and carries out commands."""

import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from forerun import ContextLengthError, ForerunError, SettingError
from forerun._api.handle import RequestHandle
from forerun._api.runtime import chat_ids
from forerun._cli.attachments import Attachment, message_with, read_attachment
from forerun._cli.chat.conversation import Conversation, Message, text_of, with_answer
from forerun._cli.chat.keyboard import listening_for_stop
from forerun._cli.chat.models import ChatModel
from forerun._cli.chat.saved import read_chat, write_chat
from forerun._cli.chat.screen import Screen, complain, note
from forerun._cli.chat.settings import SETTINGS, describe_setting, parse_setting, setting_named
from forerun._cli.choices import local_names
from forerun._cli.config import read_config
from forerun._cli.inputs import typed_path
from forerun._cli.prefill import updates_after_prefill
from forerun._cli.report import counted, duration, generated, rate
from forerun._cli.terminal import say
from forerun._events import End, Event, chunk_of
from forerun._settings.fields import SOURCE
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
        model: ChatModel,
        conversation: Conversation,
        attachments: list[Attachment],
        screen: Screen,
        *,
        typed: bool,
        quiet: bool,
        progress: bool,
    ) -> None:
        self._model, self._conversation = model, conversation
        self._attachments = attachments  # for the next message, and kept until that has an answer
        self._screen, self._typed, self._quiet, self._progress = screen, typed, quiet, progress
        self._room = model.runtime.info.context
        self._unanswered: str | None = None  # a message that got no answer, for /retry
        self._file: str | None = None
        self._leaving = False

    @property
    def _settings(self) -> dict[str, Any]:
        return self._model.settings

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
        if self._attachments:
            note(f"Never sent, for lack of a message: {self._attached()}.")
        return succeeded

    def resume(self, file: str) -> None:
        """Reports on the conversation just loaded from this file, and shows how it ended."""
        self._file, messages = file, self._conversation.messages
        note(f"Loaded {counted(len(messages), 'message')} from {file}.")
        self._adopt_system(replacing=None)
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
        message = {"role": "user", "content": message_with(self._attachments, text)}
        try:
            self._answer([*self._conversation.messages, message])
        finally:
            if self._unanswered is None:
                self._attachments = []
            elif self._attachments:
                note(f"Still attached: {self._attached()}. /unset file drops that.")

    def _attached(self) -> str:
        return ", ".join(attachment.name for attachment in self._attachments)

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
                with listening_for_stop(handle.cancel) if self._typed else contextlib.nullcontext():
                    updates = updates_after_prefill(handle, shown=self._progress)
                    verbatim = bool(self._settings.keys() & CONSTRAINTS)
                    with self._screen.answer(verbatim=verbatim) as show:
                        for update in updates:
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
        runtime = self._model.runtime

        def count(messages: list[Message]) -> int:
            try:
                return len(chat_ids(runtime.vocabulary, messages, settings, runtime.room))
            except ContextLengthError:  # far too long to be worth counting
                return self._room + 1

        while True:
            asked.fit(count, self._room, self._settings.get("max_tokens"))
            try:
                return runtime.generation([asked.prompt()], settings)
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
        if not (file := _unquoted(name) or self._file):
            raise SettingError(f"/{command} needs a file, as in /{command} chat.json")
        return file

    def _adopt_system(self, *, replacing: str | None) -> None:
        """Gives the conversation the preset's system message, unless it has one of its own."""
        preset, current = self._model.preset, self._conversation.system
        if (offered := preset.system if preset else None) == current:
            return
        if current == replacing:
            self._conversation.system = offered
            note(
                "The system message is now the preset's."
                if offered is not None
                else "The system message has gone with its preset."
            )
        elif offered is not None:
            note("The chat's system message stays as it is, in place of the preset's.")

    def model(self, name: str) -> None:
        config = read_config()
        if not name:
            say(f"The model is {self._model.name}. /model NAME switches to another.")
            presets = [f"{preset.name} ({preset.source})" for preset in config.presets.values()]
            for heading, names in (("Presets", presets), ("On this machine", local_names())):
                if names:
                    say("\n  ".join([f"\n{heading}:", *names]))
            return
        before = self._model.preset
        self._model.switch(SOURCE.check("the model", _unquoted(name)), config)
        self._room, self._conversation.dropped = self._model.runtime.info.context, 0
        self._model.introduce()
        self._adopt_system(replacing=before.system if before else None)

    def file(self, name: str) -> None:
        if name := _unquoted(name):
            self._attachments.append(read_attachment(str(typed_path(name)), name))
        if self._attachments:
            note(f"Your next message will have {self._attached()} attached.")
        else:
            say("Nothing is attached; /file FILE attaches a text file to your next message.")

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
            self._model.set(name, parse_setting(name, value[0]))
            note(describe_setting(name, self._settings))
        else:
            say(f"{describe_setting(name, self._settings)}\n{SETTINGS[name]['help']}")

    def unset(self, word: str) -> None:
        if not word:
            raise SettingError("/unset needs a name, as in /unset temperature or /unset system")
        if word == "system":
            self._conversation.system = None
            note("There is no system message now.")
        elif word == "file":
            self._attachments = []
            note("Nothing is attached now.")
        else:
            self._model.set(name := setting_named(word), None)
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
        self._conversation.system, self._file, self._attachments = system, None, []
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


def _unquoted(name: str) -> str:
    """A terminal quotes or escapes the name of a file that is dragged into it."""
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        return name[1:-1]
    plain = re.sub(r"\\(.)", r"\1", name)
    return plain if os.path.lexists(plain) and not os.path.lexists(name) else name


class Command(NamedTuple):
    run: Callable[..., None]
    argument: str
    summary: str


COMMANDS = {
    "model": Command(Session.model, "[NAME]", "go on with another model or preset, or list them"),
    "file": Command(Session.file, "[FILE]", "attach a text file to your next message"),
    "system": Command(Session.system, "[TEXT]", "set the system message, or show it"),
    "set": Command(Session.set, "[NAME [VALUE]]", "change a setting, explain one, or list them"),
    "unset": Command(
        Session.unset, "NAME", "put a setting, `system` or `file` back to its default"
    ),
    "retry": Command(Session.retry, "", "answer the last message again"),
    "continue": Command(Session.go_on, "", "go on with the last answer from where it stopped"),
    "reset": Command(Session.reset, "", "start afresh, keeping the system message and settings"),
    "save": Command(Session.save, "[FILE]", "write the whole conversation as JSON"),
    "load": Command(Session.load, "FILE", "go on with a saved conversation"),
    "help": Command(Session.help, "", "show this"),
    "exit": Command(Session.exit, "", "leave; so does Ctrl-D"),
}
