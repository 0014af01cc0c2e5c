"""`forerun completion`, and the answers that the shell then asks for at each Tab."""

import argparse
import glob
import os
import re
from typing import Any

import argcomplete

from forerun._cli.choices import model_names

_MODELS = ("SOURCE", "MODEL")  # the names that the help gives to such values
_PATHS = ("FILE", "IN", "OUT", "DIR", "FOLDER", "PATH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'Put `eval "$(forerun completion bash)"` in ~/.bashrc, the same for zsh in ~/.zshrc after '
        "compinit, `forerun completion fish | source` in config.fish, or "
        "`forerun completion powershell | Out-String | Invoke-Expression` in $PROFILE."
    )
    shells = "bash", "zsh", "fish", "powershell"
    parser.add_argument("shell", choices=shells, help="the shell to write it for")


def run(arguments: argparse.Namespace) -> None:
    print(argcomplete.shellcode(["forerun"], shell=arguments.shell))


def complete(parser: argparse.ArgumentParser) -> None:
    """Answers the shell, and ends the process."""
    argcomplete.autocomplete(
        parser,
        always_complete_options=False,
        default_completer=_values,  # type: ignore[arg-type]
    )


def _values(*, prefix: str, action: argparse.Action, **context: Any) -> list[str]:
    """What a value may be, going by its name in the help, such as auto|q8 or JSON|FILE."""
    if action.dest == "lora":  # [NAME=]SOURCE
        name, sign, path = prefix.rpartition("=")
        return [name + sign + file for file in _files(path)]
    kinds = str(action.metavar).split("|")
    values = [kind for kind in kinds if re.fullmatch("[a-z0-9_-]+", kind)]
    if action.metavar in _MODELS:
        values += [name for name in model_names() if name.startswith(prefix)]
    # Files would bury the models' names, until what is typed can only be a path.
    if set(kinds) & {*_PATHS} or (action.metavar in _MODELS and not values):
        values += _files(prefix)
    return values


def _files(prefix: str) -> list[str]:
    """argcomplete's own completer asks bash."""
    start = os.path.expanduser(prefix)  # noqa: PTH111 - it keeps a slash at the end
    found = glob.glob(f"{glob.escape(start)}*", include_hidden=True)  # noqa: PTH207
    return [prefix + name[len(start) :] + os.sep * os.path.isdir(name) for name in found]  # noqa: PTH112
