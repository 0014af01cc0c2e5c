"""Puts the default model, and what a preset holds, where a command looks for its flags."""

import argparse
import copy

from forerun._api.uses import USES
from forerun._cli.adapters import CHOICE, names_of
from forerun._cli.config import Config, Preset, read_config
from forerun._cli.flags import flag_name
from forerun._cli.terminal import say
from forerun._errors import SettingError
from forerun._settings.layers import overridden

_OTHER_MODELS = ("draft_model", "tokenizer", "reference")  # flags that name a second model


def with_config(flags: argparse.Namespace) -> argparse.Namespace:
    """A command that takes no model gets its flags as they are."""
    if "model" not in flags:
        return flags
    # The commands that look after models also take theirs as an argument.
    named = [key for key in ("source", "model") if getattr(flags, key, None) is not None]
    if len(named) > 1 or (not named and getattr(flags, "source_required", False)):
        return flags  # the command refuses that
    config = read_config()
    use = getattr(flags, "use", "completion")
    default = (config.model if use == "completion" else None) or USES[use].default
    name = getattr(flags, named[0]) if named else default
    arguments = with_model(flags, name, config)
    if "source" in arguments:
        arguments.source = None
    return arguments


def with_model(flags: argparse.Namespace, name: str, config: Config) -> argparse.Namespace:
    """A copy in which `model` is a source, and a preset fills in the flags that were left out.

    It also has `preset`, which may be None, and the original as `flags`.
    """
    arguments, preset = copy.copy(flags), config.presets.get(name)
    arguments.flags, arguments.preset = flags, preset
    arguments.model = preset.source if preset else name
    if preset and "declared" in flags:  # the other commands only deal with its files
        _note_unused(preset, _fill_in(arguments, preset), f"`{flags.command}`")
    for key in _OTHER_MODELS:
        if other := config.presets.get(getattr(flags, key, None) or ""):
            setattr(arguments, key, other.source)
            _note_unused(other, _parts(other), f"--{key.replace('_', '-')}")
    return arguments


def _fill_in(arguments: argparse.Namespace, preset: Preset) -> list[str]:
    """Returns the parts that this command has no use for."""
    unused = []
    if preset.system is not None:
        if "system" not in arguments or getattr(arguments, "raw", False):
            unused.append("system")
        elif arguments.system is None:
            arguments.system = preset.system
    settings = {flag_name(name): value for name, value in preset.settings.items()}
    if flagged := getattr(arguments, "lora", None):
        if flagged in names_of(preset.options.get("lora")):
            raise SettingError(
                f"--lora loads an adapter; --use-lora {flagged} chooses the preset's"
            )
        if settings.get(CHOICE) not in names_of(flagged):  # it goes with the adapters it was for
            settings.pop(CHOICE, None)
    own, declared = preset.options | settings, getattr(arguments, "declared", ())
    given = {name: value for name in declared if (value := getattr(arguments, name)) is not None}
    for name, value in overridden(own, given).items():
        if name in declared:
            setattr(arguments, name, value)
    return unused + [name for name in own if name not in declared]


def _parts(preset: Preset) -> list[str]:
    return [*(["system"] if preset.system is not None else []), *preset.options, *preset.settings]


def _note_unused(preset: Preset, parts: list[str], user: str) -> None:
    if parts:
        say(f"note: {user} leaves out these parts of the preset {preset.name}: {', '.join(parts)}")
