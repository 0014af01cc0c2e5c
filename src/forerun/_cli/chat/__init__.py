"""`forerun chat`"""

import argparse
import sys

from forerun import ModelError
from forerun._api.model import runtime_of
from forerun._cli.chat.conversation import Conversation
from forerun._cli.chat.lines import history_file, piped_lines, typed_lines
from forerun._cli.chat.saved import read_chat
from forerun._cli.chat.screen import note, open_screen
from forerun._cli.chat.session import COMMANDS, Session
from forerun._cli.chat.settings import NOT_FOR_CHAT, SETTINGS
from forerun._cli.flags import Quiet, add_model_flags, add_setting_flags, load_model, settings_from
from forerun._cli.report import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    parser.epilog = "From a pipe, each line is a message or a command. /help lists the commands."
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--load", metavar="FILE", help="go on with a saved chat")
    add("--no-markdown", action="store_true", help="show answers as the model wrote them")
    add("--no-history", action="store_true", help="keep no file of what you type")
    add("-q", "--quiet", action=Quiet, help="no progress and no stats")
    add_model_flags(parser)
    add_setting_flags(parser, without=NOT_FOR_CHAT)


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    conversation = Conversation([] if arguments.load is None else read_chat(arguments.load))
    if arguments.system is not None:
        conversation.system = arguments.system
    typed = sys.stdin is not None and sys.stdin.isatty()

    with load_model(arguments) as model:
        if runtime_of(model).chat_template is None:
            raise ModelError(
                f"{model.info.source} has no usable chat template; choose a model made for chat, "
                "or continue a text with `forerun generate --raw`"
            )
        screen = open_screen(markdown=not arguments.no_markdown)
        session = Session(model, conversation, settings, screen, typed=typed, quiet=arguments.quiet)
        if not arguments.quiet:
            note(f"{model.info.source}: {describe(model.info)}")
            for remark in model.info.notes:
                note(f"note: {remark}")
        if arguments.load is not None:
            session.resume(arguments.load)
        if not typed:
            return 0 if session.follow(piped_lines()) else 1
        note("/help lists the commands. Ctrl-C stops an answer, Ctrl-D leaves.")
        history = None if arguments.no_history else history_file()
        session.follow(typed_lines(COMMANDS, SETTINGS, history))
        return 0
