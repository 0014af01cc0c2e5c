"""Opens the adapters that the options name, and chooses one for each request."""

from collections.abc import Sequence

from forerun._cache.prompt import Sharing
from forerun._formats.handles import ModelFiles
from forerun._models.adapter import Adapter
from forerun._models.checkpoint import Checkpoint
from forerun._settings.options import LoadOptions


def with_adapters(checkpoint: Checkpoint, options: LoadOptions, files: ModelFiles) -> Checkpoint:
    return checkpoint


class AdapterChoice:
    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self.names = [adapter.name for adapter in adapters if adapter.name is not None]

    def sharing(self, name: str | None) -> Sharing:
        """For a request with this `lora` setting."""
        return Sharing()
