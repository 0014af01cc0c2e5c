"""The `forerun` command. Text goes to standard output; everything else to standard error."""

import contextlib
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from forerun import ForerunError, SettingError, __version__
from forerun._cli.flags import Parser, suggestion
from forerun._cli.presets import with_config
from forerun._cli.terminal import say
from forerun._errors import Note
from forerun._system import prepare_process

# Each command's summary, and the module with its add_arguments(parser) and run(arguments).
# Only the module of the command that is called gets imported.
_COMMANDS = {
    "run": ("answer a prompt with what is piped in, or with neither hold a chat", "run"),
    "generate": ("answer a prompt", "generate"),
    "chat": ("hold a conversation in the terminal", "chat"),
    "embed": ("turn texts into vectors", "embed"),
    "rerank": ("score documents for a query", "rerank"),
    "serve": ("serve models to OpenAI, Anthropic and Ollama clients, and a chat page", "serve"),
    "ps": ("show what a running server has loaded, and is doing", "ps"),
    "batch": ("answer, embed or rerank every request in a file", "batch"),
    "bench": ("measure prefill and decode speed on this machine", "bench"),
    "eval": ("measure a model's perplexity, and how far it is from another", "evaluate"),
    "export": ("write a model for llama.cpp, ONNX Runtime or ExecuTorch", "export"),
    "tune": ("have a model teach itself a draft head, to answer faster", "tune"),
    "download": ("fetch a model without running it", "manage.download"),
    "list": ("list the models on this machine", "manage.listing"),
    "where": ("print where a model's files are", "manage.where"),
    "remove": ("delete a downloaded model", "manage.remove"),
    "info": ("describe a model, and what would be used to run it", "manage.info"),
    "completion": ("print the script that gives a shell Tab completion", "completion"),
}
_ALIASES = {"pull": "download", "ls": "list", "rm": "remove", "show": "info"}  # as ollama has them


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a failure, 2 for wrong usage, or 130 after Ctrl-C."""
    if argv is None:  # the whole process is this command
        gc.freeze()  # the modules will last, so collections during start-up need not walk them
        prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal shows what its locale can; a file or a pipe loses nothing.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    if sys.stderr is None:  # closed by the caller; some libraries write to it regardless
        sys.stderr = open(os.devnull, "w", encoding="utf-8")  # noqa: PTH123, SIM115
    if argv is None and "_ARGCOMPLETE" in os.environ:  # the shell asks, since Tab was pressed
        return _complete(os.environ.get("COMP_LINE", "").split())
    try:
        with _plain_notes():
            status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        say("")
        return 130
    except BrokenPipeError:
        _discard_output()
        return 0
    except (ForerunError, OSError, MemoryError) as error:
        say(f"forerun: {' '.join(str(error).split()) or 'out of memory'}")
        if isinstance(error, OSError):
            _discard_output()
        return 2 if isinstance(error, SettingError) else 1


def _run(argv: Sequence[str]) -> int:
    if argv and argv[0] == "help":
        argv = [*argv[1:], "--help"]
    parser, commands = _parsers()
    if argv and argv[0] in commands:
        command = _prepare(commands[argv[0]], argv[0])
        arguments = commands[argv[0]].parse_all(argv[1:])
        if not getattr(arguments, "reads_config", False):
            arguments = with_config(arguments)
        return int(command.run(arguments) or 0)
    if argv and not argv[0].startswith("-"):
        parser.error(f"there is no command {argv[0]!r}{suggestion(argv[0], commands)}")
    parser.parse_args(argv)
    parser.print_help(sys.stderr)
    return 2


def _parsers() -> tuple[Parser, dict[str, Parser]]:
    """The whole program's, and each command's by every name of it. Those have no flags yet."""
    parser = Parser(prog="forerun", description="Run language models on your own machine.")
    parser.add_argument("--version", action="version", version=f"forerun {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    aliases = {name: alias for alias, name in _ALIASES.items()}
    for name, (summary, _) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        if alias := aliases.get(name):
            summary += f" (also: {alias})"
        commands.add_parser(name, help=summary, description=description)
        if alias:
            commands.add_parser(alias, description=description)
    return parser, commands.choices


def _prepare(parser: Parser, name: str) -> ModuleType:
    """Gives a command's parser its flags, and returns its module."""
    _, module = _COMMANDS[_ALIASES.get(name, name)]
    command = importlib.import_module(f"{__name__}.{module}")
    command.add_arguments(parser)
    parser.set_defaults(command=parser.prog)
    return command


def _complete(words: Sequence[str]) -> int:
    from forerun._cli.completion import complete

    parser, commands = _parsers()
    for name in commands.keys() & words:
        _prepare(commands[name], name)
    complete(parser)
    return 0


@contextlib.contextmanager
def _plain_notes() -> Iterator[None]:
    """Shows a request's notes as those of a model are shown, without Python's file and line."""
    show = warnings.showwarning

    def show_note(message: Any, category: type[Warning], *place: Any) -> None:
        say(f"note: {message}") if category is Note else show(message, category, *place)

    warnings.showwarning = show_note  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show


def _discard_output() -> None:
    """Redirects standard output, or Python would fail to flush it again at exit and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
