"""The model that a chat talks to, which /model replaces."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

from forerun import Model, ModelError
from forerun._api.model import runtime_of
from forerun._api.runtime import Runtime
from forerun._api.uses import require_use
from forerun._cli.adapters import CHOICE, choose_adapter, names_of, require_loaded
from forerun._cli.chat.screen import note
from forerun._cli.config import Config, Preset
from forerun._cli.flags import flag_name, options_from, settings_from
from forerun._cli.presets import with_model
from forerun._cli.report import describe
from forerun._settings.options import NO_HEAD, SOURCE_OPTIONS


class ChatModel:
    """Holds one model at most, with the settings for it.

    A switch closes the old model before it loads the new one. If that fails, the old one is loaded
    again when it is next needed.
    """

    def __init__(
        self, arguments: argparse.Namespace, load: Callable[[argparse.Namespace], Model]
    ) -> None:
        self._arguments, self._load, self._first = arguments, load, arguments.model
        self._flags = copy.copy(arguments.flags)  # with what /set has changed; they beat a preset
        self.settings = _settings(arguments)
        self._model: Model | None = self._open(arguments)

    @property
    def runtime(self) -> Runtime:
        if self._model is None:
            note(f"Loading {self.name} again.")
            self._model = self._open(self._arguments)
        return runtime_of(self._model)

    @property
    def preset(self) -> Preset | None:
        preset: Preset | None = self._arguments.preset
        return preset

    @property
    def name(self) -> str:
        return f"{self.preset.name} ({self._arguments.model})" if self.preset else self.source

    @property
    def source(self) -> str:
        return str(self._arguments.model)

    @property
    def sees(self) -> bool:
        return "vision" in self.runtime.info.capabilities

    @property
    def adapters(self) -> list[str]:
        return names_of(self._arguments.lora)

    def introduce(self) -> None:
        info = self.runtime.info
        adapter = self.settings.get("lora") or (isinstance(info.lora, str) and info.lora)
        note(
            f"{self.name}: {describe(info)}" + (f", with the adapter {adapter}" if adapter else "")
        )
        for remark in info.notes:
            note(f"note: {remark}")

    def set(self, name: str, value: Any) -> None:
        """None unsets it."""
        if name == "lora" and value is not None:
            require_loaded(value, self._arguments.lora or self.runtime.info.lora)
        setattr(self._flags, flag_name(name), value)
        if value is None:
            self.settings.pop(name, None)
        else:
            self.settings[name] = value

    def switch(self, name: str, config: Config) -> None:
        flags, preset = copy.copy(self._flags), config.presets.get(name)
        if (preset.source if preset else name) != self._first:
            for option in (*SOURCE_OPTIONS, "lora"):
                if getattr(flags, option, None) not in (None, NO_HEAD):
                    setattr(flags, option, None)
                    note(f"--{option.replace('_', '-')} stays with {self._first}.")
        adapters = flags.lora or (preset.options.get("lora") if preset else None)
        if (chosen := getattr(flags, CHOICE)) and chosen not in names_of(adapters):
            setattr(flags, CHOICE, None)
            note(f"{name} has no adapter named {chosen}, so that choice does not apply to it.")
        arguments = with_model(flags, name, config)
        settings, options = _settings(arguments), options_from(arguments)
        if (arguments.model, options) != (self.source, options_from(self._arguments)):
            from forerun._api.preview import preview

            # The headers show most faults, while the old model still has the chat in its cache.
            facts = preview(arguments.model, options)
            require_use(arguments.model, "completion", facts.info.capabilities)
            if not facts.chat_template:
                raise _no_template(arguments.model)
            self.close()
            self._model = self._open(arguments)
        self._arguments, self.settings = arguments, settings

    def close(self) -> None:
        model, self._model = self._model, None
        if model:
            model.close()

    def _open(self, arguments: argparse.Namespace) -> Model:
        model = self._load(arguments)
        if runtime_of(model).chat_template is None:
            model.close()
            raise _no_template(model.info.source)
        return model


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    choose_adapter(arguments, "/set lora")
    return settings_from(arguments)


def _no_template(source: str) -> ModelError:
    return ModelError(
        f"{source} has no usable chat template; choose a model made for chat, or continue a text "
        "with `forerun generate --raw`"
    )
