"""Finds a model's picture encoder."""

from forerun._formats.handles import ModelFiles
from forerun._models.checkpoint import Checkpoint
from forerun._settings.options import LoadOptions


def with_vision(checkpoint: Checkpoint, options: LoadOptions, files: ModelFiles) -> Checkpoint:
    return checkpoint
