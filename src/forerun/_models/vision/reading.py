"""A checkpoint's picture encoder, from its own folder or from an mmproj file."""

from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.gguf import GgufFile
from forerun._formats.handles import ModelFiles
from forerun._formats.partial_snapshots import unfetched
from forerun._models.checkpoint import Checkpoint
from forerun._models.config import Config
from forerun._models.families.vision import vision_families
from forerun._models.vision.base import Vision
from forerun._models.vision.source import Misfit, VisionSource


def vision_from_folder(
    checkpoint: Checkpoint, config: Config, max_tokens: int | None, files: ModelFiles
) -> Vision:
    """`config` is all of its config.json."""
    model_type, folder = config.text("model_type"), config.path.parent
    family = next((each for each in vision_families() if model_type in each.model_types), None)
    if not family:
        raise ModelError(f"the picture encoder of {model_type} is not supported")
    source = VisionSource(
        place=folder,
        config=config,
        processor=_processor(folder, files),
        tensors={name.removeprefix("model."): each for name, each in checkpoint.tensors.items()},
        text=config.section("text_config"),
        model=checkpoint.network.config,
        max_tokens=max_tokens,
    )
    return family.read_hf(source)


def _processor(folder: Path, files: ModelFiles) -> Config:
    """transformers 5 keeps the keys within processor_config.json."""
    new, old = folder / "processor_config.json", folder / "preprocessor_config.json"
    whole = Config(new, read_json(new, files, optional=True))
    if "image_processor" in whole:
        return whole.section("image_processor")
    if not files.exists(old):  # without it, a picture could only be prepared by guesswork
        raise ModelError(
            unfetched(folder, old.name)
            or f"{folder} has no {old.name}; copy that from the model that it was made from"
        )
    return Config(old, read_json(old, files))


def vision_from_mmproj(
    checkpoint: Checkpoint, model: GgufFile, mmproj: GgufFile, max_tokens: int | None
) -> Vision:
    """`model` is the checkpoint's file. Raises Misfit if the two do not belong together."""
    path, architecture = mmproj.path, checkpoint.family.gguf.architecture
    general, config = (Config(path, mmproj.metadata, key) for key in ("clip.", "clip.vision."))
    if not general.flag("has_vision_encoder"):
        raise Misfit(
            f"{path} holds no picture encoder; use the file with mmproj in its name that was "
            "published with the model"
        )
    kind = config.text("projector_type", general.text("projector_type", "mlp"))
    family = next((each for each in vision_families() if each.projector_type == kind), None)
    if not family:
        known = ", ".join(each.projector_type for each in vision_families())
        raise ModelError(
            f"{path} has a picture encoder of type {kind!r}, which is not supported; "
            f"the supported ones are {known}"
        )
    source = VisionSource(
        place=path,
        config=config,
        processor=config,
        tensors=mmproj.tensors,
        text=Config(model.path, model.metadata, f"{architecture}."),
        model=checkpoint.network.config,
        max_tokens=max_tokens,
    )
    if architecture not in family.architectures:
        raise source.misfit(f"a {kind} encoder does not go with a {architecture} model")
    if (width := config.count("projection_dim")) != source.model.hidden_size:
        raise source.misfit(f"its rows have {width} numbers, not {source.model.hidden_size}")
    for token in family.tokens:
        if not source.has_token(token):
            raise source.misfit(f"the model has no token {token}")
    return family.read_gguf(source)
