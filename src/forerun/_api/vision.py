"""Finds a model's picture encoder. A model whose own encoder is of no use still loads for text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from forerun._errors import ModelError, SettingError
from forerun._formats.files import read_json
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.handles import ModelFiles, Touched
from forerun._formats.mmproj_files import locate_mmproj, mmprojs_beside
from forerun._models.checkpoint import Checkpoint
from forerun._models.config import Config
from forerun._models.vision.base import Vision
from forerun._settings.options import NO_HEAD, LoadOptions, torch_only
from forerun._text.vocabulary import Vocabulary

T = TypeVar("T")

_NOT_ON_TORCH = 'only the native backend sees pictures; load it with backend="native" for that'


def with_vision(checkpoint: Checkpoint, options: LoadOptions, files: ModelFiles) -> Checkpoint:
    if options.mmproj == NO_HEAD:
        return checkpoint
    if isinstance(checkpoint.files, GgufFile):
        vision, problem = _of_gguf(checkpoint, checkpoint.files, options, files)
    else:
        vision, problem = _of_folder(checkpoint, checkpoint.files, options, files)
    if vision and torch_only(options):
        vision, problem = None, _NOT_ON_TORCH
    if vision:
        return replace(checkpoint, network=replace(checkpoint.network, vision=vision))
    if options.image_max_tokens:
        problem = problem or "it has no picture encoder, so image_max_tokens has no effect"
    return _without_vision(checkpoint, problem) if problem else checkpoint


def attempt_with_vision(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    options: LoadOptions,
    use: Callable[[Checkpoint], T],
) -> T:
    """Calls `use`; and again without an encoder that nobody named, if it fails with that.

    Headers do not show that an encoder's weights are damaged, or that memory has no room for it.
    """
    try:
        return use(checkpoint)
    except ModelError as error:
        if options.mmproj or not checkpoint.network.vision or isinstance(error, Touched):
            raise
        why = str(error)
    vocabulary.vision = None
    return use(_without_vision(checkpoint, why))


def _without_vision(checkpoint: Checkpoint, why: str) -> Checkpoint:
    notes = *checkpoint.notes, f"it takes no pictures: {why}"
    return replace(checkpoint, network=replace(checkpoint.network, vision=None), notes=notes)


def _of_folder(
    checkpoint: Checkpoint, folder: Path, options: LoadOptions, files: ModelFiles
) -> tuple[Vision | None, str | None]:
    """The encoder; or, if there was meant to be one, why there is none."""
    if options.mmproj:
        raise SettingError(
            f"mmproj is for GGUF models, but {folder} holds safetensors, which include their "
            "picture encoder if they have one; leave it out"
        )
    config = Config(folder / "config.json", read_json(folder / "config.json", files))
    if "vision_config" not in config:
        return None, None
    from forerun._models.vision.reading import vision_from_folder

    try:
        return vision_from_folder(checkpoint, config, options.image_max_tokens, files), None
    except Touched:
        raise
    except ModelError as error:
        return None, str(error)


def _of_gguf(
    checkpoint: Checkpoint, model: GgufFile, options: LoadOptions, files: ModelFiles
) -> tuple[Vision | None, str | None]:
    """As `_of_folder`. A file that the user named has to work."""
    paths: Sequence[Path | GgufFile]
    if named := options.mmproj:
        paths = [locate_mmproj(named, progress=bool(options.progress))]
    else:
        own = checkpoint.projector
        paths = [own] if own else mmprojs_beside(model.path, files)
    if not paths:
        return None, None
    from forerun._models.vision.reading import vision_from_mmproj
    from forerun._models.vision.source import Misfit

    problem = None
    for path in paths:
        try:
            mmproj = path if isinstance(path, GgufFile) else read_gguf(path, files)
            return vision_from_mmproj(checkpoint, model, mmproj, options.image_max_tokens), None
        except ModelError as error:
            if named or isinstance(error, Touched):
                raise
            if checkpoint.projector or not isinstance(error, Misfit):
                problem = problem or str(error)
    return None, problem
