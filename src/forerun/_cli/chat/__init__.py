"""`forerun chat`"""

import argparse
import contextlib

from forerun import SettingError
from forerun._cli.attachments import add_attachment_flags, read_attachment
from forerun._cli.chat.commands import COMMANDS, follow, resume
from forerun._cli.chat.conversation import Conversation
from forerun._cli.chat.lines import history_file, piped_lines, typed_lines
from forerun._cli.chat.models import ChatModel
from forerun._cli.chat.saved import read_chat
from forerun._cli.chat.screen import note, open_screen
from forerun._cli.chat.session import Session
from forerun._cli.chat.settings import NOT_FOR_CHAT, SETTINGS
from forerun._cli.flags import Quiet, add_model_flags, add_setting_flags, load_model
from forerun._cli.inputs import STDIN, stdin_is_terminal
from forerun._progress import wanted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.epilog = "From a pipe, each line is a message or a command. /help lists the commands."
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--load", metavar="FILE", help="go on with a saved chat")
    add_attachment_flags(parser, " to the first message")
    add("--no-markdown", action="store_true", help="show answers as the model wrote them")
    add("--no-history", action="store_true", help="keep no file of what you type")
    add("-q", "--quiet", action=Quiet, help="no progress and no stats")
    add_model_flags(parser)
    add_setting_flags(parser, without=NOT_FOR_CHAT)


def run(arguments: argparse.Namespace) -> int:
    conversation = Conversation([] if arguments.load is None else read_chat(arguments.load))
    # A preset's system message gives way to that of a saved chat, but the flag's does not.
    if arguments.flags.system is not None or conversation.system is None:
        conversation.system = arguments.system
    if STDIN in arguments.file:
        raise SettingError(
            "a chat reads its messages from standard input; give --file a file, and --image too"
        )
    attachments = [read_attachment(name) for name in arguments.file]
    typed = stdin_is_terminal()

    with contextlib.closing(ChatModel(arguments, load_model)) as model:
        session = Session(
            model,
            conversation,
            open_screen(markdown=not arguments.no_markdown),
            typed=typed,
            quiet=arguments.quiet,
            progress=wanted(arguments.progress),
        )
        session.attach(attachments)
        if not arguments.quiet:
            model.introduce()
        if arguments.load is not None:
            resume(session, arguments.load)
        if not typed:
            return 0 if follow(session, piped_lines()) else 1
        note("/help lists the commands. Ctrl-C stops an answer, Ctrl-D leaves.")
        history = None if arguments.no_history else history_file()
        follow(session, typed_lines(COMMANDS, SETTINGS, history))
        return 0
