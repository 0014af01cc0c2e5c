"""`forerun run`"""

import argparse

from forerun import SettingError
from forerun._cli import generate
from forerun._cli.attachments import MOST_BYTES, Attachment, attached_picture
from forerun._cli.inputs import (
    STDIN,
    IsPicture,
    read_text_file,
    shown_name,
    stdin_is_piped,
    stdin_is_terminal,
)
from forerun._cli.presets import with_config
from forerun._cli.terminal import say
from forerun._settings.fields import SOURCE

_EXAMPLE = "as in `forerun run MODEL Why is the sky blue`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT ...] [options]"
    parser.epilog = "What is piped in goes before the prompt. With neither, a chat begins."
    add = parser.add_argument
    add("source", nargs="?", metavar="MODEL", help="a preset, or a source as for -m")
    add("words", nargs="*", metavar="PROMPT", help="needs no quotes; put -- before a word like -x")
    generate.add_flags(parser)
    chat = parser.add_argument_group("chat")
    chat.add_argument("--load", metavar="FILE", help="go on with a saved chat")
    chat.add_argument("--no-markdown", action="store_true", help="show answers as written")
    chat.add_argument("--no-history", action="store_true", help="keep no file of what you type")
    parser.set_defaults(reads_config=True)  # what a preset can give depends on the kind of run


def run(flags: argparse.Namespace) -> int:
    if flags.source is not None and flags.model is not None:
        raise SettingError(f"run takes the model first and needs no -m, {_EXAMPLE}")
    if (name := flags.model if flags.source is None else flags.source) is None:
        raise SettingError(f"name a model, {_EXAMPLE}; `forerun list` shows those on this machine")
    flags.model, flags.source = SOURCE.check("the model", name), None
    flags.prompt = " ".join(flags.words) if flags.words else None

    piped: str | Attachment = ""
    if stdin_is_piped() and STDIN not in generate.inputs_named(flags):
        try:
            piped = read_text_file(STDIN, MOST_BYTES).removesuffix("\n")
        except IsPicture as found:
            piped = attached_picture(found.data, shown_name(STDIN))
    is_asked = piped or flags.prompt is not None or flags.prompt_file is not None
    if not (is_asked or (flags.file and (STDIN in flags.file or not stdin_is_terminal()))):
        return _chat(flags)
    if flags.load is not None:
        raise SettingError("--load is for a chat; leave out the prompt, or use `forerun chat`")
    generate.answer(with_config(flags), piped=piped)
    return 0


def _chat(flags: argparse.Namespace) -> int:
    from forerun._cli import chat
    from forerun._cli.chat.settings import NOT_FOR_CHAT

    given = {name: getattr(flags, name) is not None for name in ("assistant", *NOT_FOR_CHAT)}
    given |= {"raw": flags.raw, "json": flags.json, "num_samples": flags.num_samples != 1}
    if unusable := [name.replace("_", "-") for name in given if given[name]]:
        raise SettingError(f"--{unusable[0]} is not for a chat; give a prompt, or leave it out")
    flags.declared = [name for name in flags.declared if name not in NOT_FOR_CHAT]
    flags.command = "forerun chat"
    if not stdin_is_terminal():
        say("note: there is no prompt, and standard input is empty, so the chat ends at once")
    return chat.run(with_config(flags))
