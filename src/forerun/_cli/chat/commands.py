"""Tells commands from messages, and carries them out. One that fails changes nothing."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from forerun import ForerunError, SettingError
from forerun._cli.adapters import either
from forerun._cli.attachments import PictureName, read_attachment
from forerun._cli.chat.conversation import Conversation, pictures_in, text_of
from forerun._cli.chat.paths import files_in, unquoted
from forerun._cli.chat.saved import read_chat, write_chat
from forerun._cli.chat.screen import complain, note
from forerun._cli.chat.session import Session
from forerun._cli.chat.settings import SETTINGS, describe_setting, parse_setting, setting_named
from forerun._cli.choices import local_names
from forerun._cli.config import read_config
from forerun._cli.inputs import typed_path
from forerun._cli.report import counted
from forerun._cli.terminal import say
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


def follow(session: Session, lines: Iterable[str]) -> bool:
    """Returns whether every line succeeded."""
    succeeded = True
    for line in lines:
        try:
            if command := _COMMAND.fullmatch(line):
                _obey(session, command[1], (command[2] or "").strip())
            elif line.strip():
                session.send(line[1:] if line.startswith(" /") else line)
        except ForerunError as error:
            complain(("" if session.typed else "forerun: ") + " ".join(str(error).split()))
            succeeded = False
        except KeyboardInterrupt:
            if not session.typed:
                raise
            note("\nStopped.")
        if session.leaving:
            break
    if session.attachments:
        note(f"Never sent, for lack of a message: {session.attached}.")
    return succeeded


def resume(session: Session, file: str) -> None:
    """Reports on the conversation just loaded from this file, and shows how it ended."""
    session.file, messages = file, session.conversation.messages
    note(f"Loaded {counted(len(messages), 'message')} from {file}.")
    _adopt_system(session, replacing=None)
    _explain_unseen_pictures(session)
    for message in messages[-2:] if session.typed else ():
        text = "[picture] " * pictures_in(message) + " ".join(text_of(message).split())
        note(f"{message['role']}: {text[:200]}{'...' if text[200:] else ''}")


def _obey(session: Session, word: str, argument: str) -> None:
    name = _ALIASES.get(word.lower(), word.lower())
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean /{close[0]}?" if close else "/help lists them"
        raise SettingError(f"there is no command /{word}; {hint}")
    command = COMMANDS[name]
    if argument and not command.argument:
        raise SettingError(f"/{name} takes nothing after it")
    command.run(*((session, argument) if command.argument else (session,)))


def _file_named(session: Session, command: str, name: str) -> str:
    if not (file := unquoted(name) or session.file):
        raise SettingError(f"/{command} needs a file, as in /{command} chat.json")
    return file


def _adopt_system(session: Session, *, replacing: str | None) -> None:
    """Gives the conversation the preset's system message, unless it has one of its own."""
    preset, current = session.model.preset, session.conversation.system
    if (offered := preset.system if preset else None) == current:
        return
    if current == replacing:
        session.conversation.system = offered
        note(
            "The system message is now the preset's."
            if offered is not None
            else "The system message has gone with its preset."
        )
    elif offered is not None:
        note("The chat's system message stays as it is, in place of the preset's.")


def _explain_unseen_pictures(session: Session) -> None:
    if (pictures := pictures_in(*session.conversation.messages)) and not session.model.sees:
        note(
            f"This model cannot see pictures, so it gets the chat without its "
            f"{counted(pictures, 'picture')}. Nothing is lost for /save or for a vision model."
        )


def _model(session: Session, name: str) -> None:
    config, model = read_config(), session.model
    if not name:
        say(f"The model is {model.name}. /model NAME switches to another.")
        presets = [f"{preset.name} ({preset.source})" for preset in config.presets.values()]
        for heading, names in (("Presets", presets), ("On this machine", local_names())):
            if names:
                say("\n  ".join([f"\n{heading}:", *names]))
        return
    before = model.preset
    model.switch(SOURCE.check("the model", unquoted(name)), config)
    session.measure_again()
    model.introduce()
    _adopt_system(session, replacing=before.system if before else None)
    _explain_unseen_pictures(session)


def _file(session: Session, text: str) -> None:
    _attach(session, text, str, "/file FILE attaches a text file")


def _image(session: Session, text: str) -> None:
    _attach(session, text, PictureName, "/image FILE attaches a picture")


def _attach(session: Session, text: str, kind: type[str], how: str) -> None:
    names = files_in(text)
    for name in names[1:]:
        if not typed_path(name).exists():
            raise SettingError(f"there is no file {name}; name only files, then send your message")
    session.attach([read_attachment(kind(typed_path(name)), name) for name in names])
    if session.attachments:
        note(f"Your next message will have {session.attached} attached.")
    else:
        say(f"Nothing is attached; {how} to your next message.")


def _system(session: Session, text: str) -> None:
    if text:
        session.conversation.system = text
        note("The system message is set.")
    else:
        say(session.conversation.system or "There is no system message; /system TEXT sets one.")


def _set(session: Session, text: str) -> None:
    model = session.model
    if not text:
        say("\n".join(describe_setting(name, model.settings) for name in SETTINGS))
        return
    word, *value = _NAME_END.split(text, maxsplit=1)
    name = setting_named(word)
    if value:
        model.set(name, parse_setting(name, value[0]))
        note(describe_setting(name, model.settings))
    else:
        choices = f": {either(model.adapters)}" if name == "lora" and model.adapters else ""
        say(f"{describe_setting(name, model.settings)}\n{SETTINGS[name]['help']}{choices}")


def _unset(session: Session, word: str) -> None:
    if not word:
        raise SettingError("/unset needs a name, as in /unset temperature or /unset system")
    if word == "system":
        session.conversation.system = None
        note("There is no system message now.")
    elif word in ("file", "image"):
        texts = [attachment for attachment in session.attachments if not attachment.picture]
        session.attachments = texts if word == "image" else []
        note(
            f"Still attached: {session.attached}."
            if session.attachments
            else "Nothing is attached now."
        )
    else:
        session.model.set(name := setting_named(word), None)
        note(describe_setting(name, session.model.settings))


def _retry(session: Session) -> None:
    if session.unanswered is not None:
        session.send(session.unanswered)
        return
    if session.model.settings.get("continue_final_message"):
        _continue(session)
        return
    if not (starts := session.conversation.turn_starts):
        raise SettingError("there is nothing to retry; send a message first")
    if "seed" in session.model.settings:
        note("One seed gives one text; /unset seed lets the answer vary.")
    session.answer(session.conversation.messages[: starts[-1] + 1])


def _continue(session: Session) -> None:
    messages = session.conversation.messages
    if not messages or messages[-1]["role"] != "assistant":
        raise SettingError("there is no answer to go on with; send a message first")
    if constraints := session.model.settings.keys() & CONSTRAINTS:
        raise SettingError(
            f"{min(constraints)} would start afresh in the middle of the answer; "
            "/unset it, or raise max_tokens and /retry"
        )
    session.answer(messages)


def _reset(session: Session) -> None:
    system = session.conversation.system
    session.replace(Conversation())
    session.conversation.system, session.file, session.attachments = system, None, []
    note("A new conversation" + (", with the same system message." if system else "."))


def _save(session: Session, name: str) -> None:
    file, messages = _file_named(session, "save", name), session.conversation.messages
    if not messages:  # most likely a slip for /load
        raise SettingError("there is nothing to save yet; /load opens a saved chat")
    write_chat(file, messages)
    session.file = file
    note(f"Saved {counted(len(messages), 'message')} to {file}.")


def _load(session: Session, name: str) -> None:
    file = _file_named(session, "load", name)
    session.replace(Conversation(read_chat(file)))
    resume(session, file)


def _help(session: Session) -> None:
    for name, command in COMMANDS.items():
        say(f"{f'/{name} {command.argument}':<21}{command.summary}")
    say("\n" + _KEYS)


def _exit(session: Session) -> None:
    session.leaving = True


class Command(NamedTuple):
    run: Callable[..., None]
    argument: str
    summary: str


COMMANDS = {
    "model": Command(_model, "[NAME]", "go on with another model or preset, or list them"),
    "file": Command(_file, "[FILE]", "attach a text file to your next message"),
    "image": Command(_image, "[FILE]", "attach a picture to your next message"),
    "system": Command(_system, "[TEXT]", "set the system message, or show it"),
    "set": Command(_set, "[NAME [VALUE]]", "change a setting, explain one, or list them"),
    "unset": Command(
        _unset, "NAME", "put a setting, `system`, `file` or `image` back to its default"
    ),
    "retry": Command(_retry, "", "answer the last message again"),
    "continue": Command(_continue, "", "go on with the last answer from where it stopped"),
    "reset": Command(_reset, "", "start afresh, keeping the system message and settings"),
    "save": Command(_save, "[FILE]", "write the whole conversation as JSON"),
    "load": Command(_load, "FILE", "go on with a saved conversation"),
    "help": Command(_help, "", "show this"),
    "exit": Command(_exit, "", "leave; so does Ctrl-D"),
}
