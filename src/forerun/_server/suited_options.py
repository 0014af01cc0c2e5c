"""One model's options, on a server whose flags are given for all its models."""

import contextlib
import dataclasses
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from forerun._api.card import ModelCard, model_card
from forerun._api.fetching import fetch_model, require_readable
from forerun._api.opening import open_checkpoint
from forerun._errors import ForerunError
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program
from forerun._models.retrieval import recipe_of
from forerun._progress import wanted
from forerun._server.exchange import LOG, one_line
from forerun._settings.options import LoadOptions, resolve_options

# An encoder may refuse these, although they suit the language models beside it.
_FOR_LANGUAGE_MODELS = "context image_max_tokens backend device dtype compile max_autotune"


class SuitedOptions:
    def __init__(self, name: str, source: str, given: Mapping[str, Any], shared: Set[str]) -> None:
        """`shared` names the options that were given for other models too."""
        self._name, self._source = name, source
        self.values = dict(given)  # reading the card may take some out
        self.may_drop = [option for option in _FOR_LANGUAGE_MODELS.split() if option in shared]

    def fetch(self) -> None:
        options = resolve_options(self.values)
        options = dataclasses.replace(options, progress=wanted(options.progress))
        fetch_model(self._source, options, self._require_readable)

    def read_card(self) -> ModelCard:
        """An encoder that refuses the shared options goes without them."""
        try:
            return model_card(self._source, self.values)
        except ForerunError:
            with contextlib.suppress(ForerunError):
                if self.may_drop and not (card := model_card(self._source, self._plain())).writes:
                    self._drop()
                    return card
            raise

    def _drop(self) -> None:
        dropped, self.may_drop = self.may_drop, []
        for option in dropped:
            self.values.pop(option, None)
        flags = ", ".join(f"--{option.replace('_', '-')}" for option in dropped)
        LOG.warning("note: %s", one_line(f"{self._name} is an encoder, and goes without {flags}"))

    def _plain(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self.may_drop}

    def _require_readable(
        self, name: str, path: Path, options: LoadOptions, files: ModelFiles
    ) -> None:
        """An encoder is worth downloading whatever it makes of the shared options."""
        if self.may_drop and not is_program(path):
            recipe = recipe_of(open_checkpoint(path, None, files))
            if recipe and not recipe.writes:
                defaults = {option: getattr(LoadOptions(), option) for option in self.may_drop}
                options = dataclasses.replace(options, **defaults)
        require_readable(name, path, options, files)
