"""Opens the heads that come with models: in the model's own files, or in files of their own."""

from collections.abc import Collection
from pathlib import Path

from forerun._formats.files import read_json
from forerun._formats.gguf import read_gguf
from forerun._formats.gguf_names import is_gguf
from forerun._formats.handles import ModelFiles
from forerun._formats.safetensors import read_folder
from forerun._models.checkpoint import Checkpoint
from forerun._models.config import Config
from forerun._models.draft_head import WrongHead
from forerun._models.families import gemma4, gguf_family, hf_family
from forerun._models.family import Family
from forerun._models.from_folder import language_config
from forerun._models.from_gguf import config_from_gguf
from forerun._models.heads import assistant, mtp
from forerun._models.heads.assistant import StoredAssistant
from forerun._models.heads.mtp import StoredMtp
from forerun._models.model_config import checked
from forerun._models.network import Network


def takes_assistant(family: Family) -> bool:
    return family.gguf is gemma4.FAMILY.gguf


def built_in(checkpoint: Checkpoint) -> StoredMtp | None:
    place, parts = checkpoint.files, (checkpoint.family, checkpoint.network.config)
    if isinstance(place, Path):
        return mtp.in_folder(place, *parts, checkpoint.tensors)
    return mtp.in_gguf(place.path, *parts, checkpoint.tensors)


def open_shipped(
    path: Path, source: str, checkpoint: Checkpoint, wanted: Collection[int], files: ModelFiles
) -> Network:
    """The model's network, with the head in this folder or GGUF file."""
    with files.together():
        stored = _stored(path, files)
    if not stored:
        raise WrongHead(
            f"{source} holds no draft head; name a file from `forerun tune`, a Gemma 4 assistant "
            "or Qwen3.5's prediction layer, or give a whole model as draft_model"
        )
    network, family = checkpoint.network, checkpoint.family
    if isinstance(stored, StoredMtp):
        kind, fits, width = "Qwen3.5", family.has_mtp, stored.config.hidden_size
    else:
        kind, fits, width = "Gemma 4", takes_assistant(family), stored.model_width
    ours = network.config.hidden_size, network.config.vocab_size
    if not fits or (width, stored.config.vocab_size) != ours:
        raise WrongHead(
            f"{source} is for a {kind} model of width {width:,} with {stored.config.vocab_size:,} "
            f"tokens, but this is a {family.name} model of width {ours[0]:,} with {ours[1]:,}; "
            "name a head that was made for it"
        )
    return stored.attach(network, source, wanted)


def _stored(path: Path, files: ModelFiles) -> StoredMtp | StoredAssistant | None:
    # Ollama names its files by their digests.
    if path.is_file() and (is_gguf(path.name) or files.open(path).read(0, 4) == b"GGUF"):
        file = read_gguf(path, files)
        name = file.metadata.get("general.architecture")
        if name == gemma4.ASSISTANT_ARCHITECTURE:
            return assistant.in_gguf(file)
        if (family := gguf_family(name)) and family.has_mtp:
            return mtp.in_gguf(path, *config_from_gguf(file), file.tensors)
    elif (path / "config.json").exists():
        whole = Config(path / "config.json", read_json(path / "config.json", files))
        if whole.get("model_type") in gemma4.ASSISTANT_TYPES:
            return assistant.in_folder(path, whole, files)
        if (family := hf_family(whole.get("model_type"))) and family.has_mtp:
            family, config = language_config(whole)
            model = checked(family.hf.read(config), config)
            return mtp.in_folder(path, family, model, read_folder(path, files))
    return None
