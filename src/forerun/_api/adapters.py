"""Opens the adapters that the options name, and chooses one for each request."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from forerun._cache.prompt import Sharing
from forerun._errors import ModelError, SettingError, setting_error
from forerun._formats.handles import ModelFiles
from forerun._models.adapter import Adapter
from forerun._models.checkpoint import Checkpoint
from forerun._settings.options import LoadOptions


def with_adapters(checkpoint: Checkpoint, options: LoadOptions, files: ModelFiles) -> Checkpoint:
    if not (options.lora or checkpoint.adapter):
        return checkpoint
    from forerun._models.lora.fitting import fit
    from forerun._models.lora.from_gguf import read_gguf_adapter
    from forerun._models.lora.from_peft import read_peft

    adapters, notes = [], list(checkpoint.notes)
    for name, source, path in _located(checkpoint, options):
        with files.together():
            stored = (read_peft if path.is_dir() else read_gguf_adapter)(path, files)
        adapters.append(fit(stored, checkpoint, name, source))
        notes += stored.notes
    network = dataclasses.replace(checkpoint.network, adapters=tuple(adapters))
    return dataclasses.replace(checkpoint, network=network, notes=tuple(notes))


def _located(checkpoint: Checkpoint, options: LoadOptions) -> list[tuple[str | None, str, Path]]:
    """Each adapter's name, source and path."""
    from forerun._formats.adapter_files import locate_adapter

    if own := checkpoint.adapter:
        if options.lora:
            raise SettingError(
                "this model has an adapter of its own, and a request can have only one; leave lora "
                "out, or load the model's base"
            )
        return [(None, str(own), own)]
    assert options.lora
    sources = [(None, options.lora)] if isinstance(options.lora, str) else options.lora.items()
    progress = bool(options.progress)
    return [(name, each, locate_adapter(each, progress=progress)) for name, each in sources]


def refuse_adapters(checkpoint: Checkpoint, options: LoadOptions, who: str) -> None:
    """For what reads only the base's weights."""
    if options.lora or checkpoint.adapter:
        raise ModelError(
            f"{who} does not support a model with a LoRA adapter; name its base model alone, or "
            "a copy into which the adapter was merged"
        )


class AdapterChoice:
    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self.names = [adapter.name for adapter in adapters if adapter.name is not None]
        self._sharings = {
            adapter.name: Sharing(adapter.key, adapter=number)
            for number, adapter in enumerate(adapters)
        }

    def sharing(self, name: str | None) -> Sharing:
        """For a request with this `lora` setting."""
        if name is None or name in self._sharings:
            return self._sharings.get(name, Sharing())
        if self.names:
            remedy = f"choose one of {', '.join(map(repr, self.names))}, or leave it out"
        elif self._sharings:
            remedy = "the one that is loaded applies to every request, so leave lora out"
        else:
            remedy = "load the model with lora={name: source}, or leave it out"
        raise setting_error("lora", f"lora is {name!r}, but no adapter has that name; {remedy}")
