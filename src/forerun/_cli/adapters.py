"""--lora loads adapters, and --use-lora chooses among those that have names."""

import argparse
import re
from collections.abc import Sequence

from forerun import SettingError
from forerun._cli.terminal import say
from forerun._formats.source import local_path
from forerun._settings.fields import SOURCE

Adapters = str | dict[str, str] | None  # as the option has them

CHOICE = "use_lora"  # where the setting `lora` is among the flags, since the option has its name

_NAMED = re.compile(r"([^=/\\~]*)=(.*)", re.DOTALL)


class AddAdapter(argparse.Action):
    def __call__(
        self, parser: object, arguments: argparse.Namespace, text: object, *unused: object
    ) -> None:
        try:
            arguments.lora = with_adapter(arguments.lora, str(text))
        except SettingError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def with_adapter(earlier: Adapters, text: str) -> str | dict[str, str]:
    """Adds [NAME=]SOURCE. A path such as runs/lr=1e-4 has no name in it."""
    named = None if local_path(text) else _NAMED.fullmatch(text)
    if earlier and not (named and isinstance(earlier, dict)):
        raise SettingError(
            "a request has only one adapter, so give each of several a name, as in sql=./adapter"
        )
    if not named:
        return str(SOURCE.check("the adapter", text))
    assert not isinstance(earlier, str)
    if not (name := named[1].strip()) or not named[2].strip():
        raise SettingError(f"must be SOURCE or NAME=SOURCE, not {text!r}")
    if name in (earlier or {}):
        raise SettingError(f"two adapters are named {name}; give each its own name")
    return (earlier or {}) | {name: SOURCE.check("the adapter", named[2])}


def names_of(adapters: Adapters) -> list[str]:
    return list(adapters) if isinstance(adapters, dict) else []


def require_loaded(name: str, adapters: Adapters) -> None:
    if name in (names := names_of(adapters)):
        return
    remedy = f"load it with --lora {name}=SOURCE"
    if names:
        remedy = f"choose {either(names)}"
    elif adapters:
        remedy = "the one that is loaded has no name, and is always used"
    raise SettingError(f"no adapter is named {name!r}; {remedy}")


def choose_adapter(arguments: argparse.Namespace, how: str = "--use-lora") -> str | None:
    """Settles the choice for a command whose requests cannot each make their own.

    One adapter on the command line is meant to be used, even if it has a name.
    """
    name, names = getattr(arguments, CHOICE), names_of(arguments.lora)
    if name is not None:
        require_loaded(name, arguments.lora)
    elif len(names) == 1 and arguments.flags.lora:
        setattr(arguments, CHOICE, name := names[0])
    elif names:
        say(f"note: no adapter is chosen, so the base model runs; {how} takes {either(names)}")
    return name if name is None else str(name)


def either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
