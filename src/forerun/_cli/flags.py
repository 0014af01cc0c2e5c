"""Flags for every option and setting, made from their declarations."""

import argparse
import dataclasses
import functools
import json
import os
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import forerun
from forerun._api.uses import USES
from forerun._cli.adapters import CHOICE, AddAdapter
from forerun._cli.inputs import read_input
from forerun._cli.uses import load_for
from forerun._formats.names import has_drive
from forerun._settings.fields import Kind, need
from forerun._settings.generation import GenerationSettings, check_settings
from forerun._settings.options import LoadOptions


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        raise forerun.SettingError(f"{message} (see `{self.prog} --help`)")

    def parse_all(self, argv: Sequence[str]) -> argparse.Namespace:
        """Takes flags and other arguments in any order, and suggests a fix for an unknown one."""
        arguments, rest = self.parse_known_intermixed_args(argv)
        if rest:
            self.error(f"unrecognized arguments: {' '.join(rest)}{self._hint(rest[0], arguments)}")
        return arguments

    def _hint(self, word: str, arguments: argparse.Namespace) -> str:
        if word.startswith("-"):
            return suggestion(word.partition("=")[0], self._option_string_actions)
        if "prompt" in arguments:
            return "; put the prompt in quotes, and name a model with -m"
        if "source" in arguments:
            return "; name one model at a time"
        return "; name a model with -m" if "model" in arguments else ""


def suggestion(word: str, known: Collection[str]) -> str:
    import difflib

    close = [name for name in known if name.startswith(word)] or difflib.get_close_matches(
        word, known, 1, cutoff=0.75
    )
    return f"; did you mean {close[0]}?" if close else ""


class Quiet(argparse.Action):
    """A switch that also turns progress off, unless --progress is given."""

    def __init__(self, option_strings: list[str], dest: str, help: str) -> None:
        super().__init__(option_strings, dest, nargs=0, default=False, help=help)

    def __call__(self, parser: object, arguments: argparse.Namespace, *unused: object) -> None:
        arguments.quiet, arguments.progress = True, bool(arguments.progress)


def add_model_flags(
    parser: argparse.ArgumentParser,
    without: Collection[str] = (),
    helps: Mapping[str, str] | None = None,
    *,
    several: bool = False,
    use: str = "completion",
) -> None:
    """`helps` has the help for flags that mean something else to this command.

    With `several`, `model` is a list of names as they were typed, or None, and the command itself
    looks for them in the config file.
    """
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        action="append" if several else "store",
        metavar="SOURCE",
        help=f"a preset, a Hugging Face name, NAME:FILE.gguf, a folder or a file"
        f"{'; may be repeated' if several else ''}"
        f"{'. The config file can set another default' if use == 'completion' else ''}"
        f" (default: {USES[use].default})",
    )
    parser.set_defaults(reads_config=several, use=use)
    _add_fields(group, LoadOptions, without, helps or {})


def add_setting_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    note = "A sampling setting that is left out comes from the model, if the model has one."
    _add_fields(parser.add_argument_group("settings", note), GenerationSettings, without, {})


def add_adapter_choice(parser: argparse.ArgumentParser) -> None:
    """For a command that has no other setting."""
    others = {field.name for field in dataclasses.fields(GenerationSettings)} - {"lora"}
    _add_fields(parser.add_argument_group("settings"), GenerationSettings, others, {})


def flag_name(setting: str) -> str:
    """Its name among the arguments, and with dashes its flag."""
    return CHOICE if setting == "lora" else setting


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, LoadOptions)


def settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    return check_settings(_given(arguments, GenerationSettings))


def load_model(arguments: argparse.Namespace, **overrides: Any) -> forerun.Model:
    """Refuses a model that is not made for the command."""
    return load_for(arguments.use, arguments.model, options_from(arguments) | overrides)


def parse_value(kind: Kind, text: str) -> Any:
    """For argparse's `type`."""
    assert kind.parse
    shown = repr(text) if len(text) < 100 else reprlib.repr(text)
    try:
        if kind.in_file and names_a_file(text):
            text, shown = read_input(text), f"what is in {text}"
        value = kind.parse(text)
        need(value is not None)  # JSON's null would pass for a flag left out
        return value
    except json.JSONDecodeError as error:
        shown += f" ({error})"
    except forerun.ForerunError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except (TypeError, ValueError, OverflowError, RecursionError, OSError):
        pass
    raise argparse.ArgumentTypeError(f"must be {kind.expected}, not {shown}")


def names_a_file(text: str, folder: Path = Path()) -> bool:
    """True for a mistyped name too, since JSON and grammars have one of these characters."""
    if has_drive(text) or (text and os.path.lexists(folder / text)):
        return True
    return text not in ("", "-") and not set(text) & set('{[":=')


def _given(arguments: argparse.Namespace, table: type[Any]) -> dict[str, Any]:
    values = {
        field.name: getattr(arguments, _name_in(table, field.name), None)
        for field in dataclasses.fields(table)
    }
    return {name: value for name, value in values.items() if value is not None}


def _name_in(table: type[Any], field: str) -> str:
    return flag_name(field) if table is GenerationSettings else field


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _add_fields(
    group: argparse._ArgumentGroup,
    table: type[Any],
    without: Collection[str],
    helps: Mapping[str, str],
) -> None:
    for field in dataclasses.fields(table):
        if field.name in without:
            continue
        name = _name_in(table, field.name)
        # A command may have a flag of its own by such a name, as bench has --max-tokens.
        group.set_defaults(declared=(*(group.get_default("declared") or ()), name))
        kind, description = field.metadata["kind"], field.metadata["help"]
        if field.default not in (None, ()):
            description += f" (default: {_shown(field.default)})"
        description = helps.get(field.name, description)
        flag = "--" + name.replace("_", "-")
        if name == "lora":
            description += "; may be repeated"
            group.add_argument(flag, action=AddAdapter, metavar=kind.metavar, help=description)
        elif kind.parse is None:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
        else:
            group.add_argument(
                flag,
                action="append" if kind.repeated else "store",
                type=functools.partial(parse_value, kind),
                metavar=kind.metavar,
                help=description,
            )
