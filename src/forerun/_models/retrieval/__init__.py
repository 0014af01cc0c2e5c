"""Models that embed or rerank: text encoders, and language models that were taught to.

Every load passes through this file, so it only looks for signs of such a model.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from forerun._formats.files import read_json
from forerun._formats.gguf import GgufFile
from forerun._formats.handles import ModelFiles
from forerun._models.checkpoint import Checkpoint
from forerun._models.config import Config
from forerun._models.families import gguf_family, hf_family, reranker_form
from forerun._models.family import Family

if TYPE_CHECKING:
    from forerun._models.retrieval.recipe import Recipe

MODULES = "modules.json"
BIDIRECTIONAL = "use_bidirectional_attention"
CLASSIFIER_TENSOR = "cls.output.weight"
BY_NAME = "it is taken for a reranker by its name, and gets its makers' prompt for that"
UNABLE = "it can neither embed nor rerank"
_README_BYTES = 1 << 14


def recipe_of(checkpoint: Checkpoint) -> "Recipe | None":
    """How it embeds or reranks, if it does."""
    return getattr(checkpoint, "recipe", None)


def is_encoder(checkpoint: Checkpoint) -> bool:
    recipe = recipe_of(checkpoint)
    return bool(recipe and recipe.bidirectional)


def unable(checkpoint: Checkpoint, reason: object) -> Checkpoint:
    """A language model that can only write, though it seems to have been made for more."""
    return replace(checkpoint, notes=(*checkpoint.notes, f"{UNABLE}: {reason}"))


def folder_only_writes(folder: Path, files: ModelFiles) -> bool:
    """Whether it surely holds a plain language model."""
    if files.exists(folder / MODULES):
        return False
    config = Config(folder / "config.json", read_json(folder / "config.json", files))
    family = hf_family(config.get("model_type"))
    if not family or config.get(BIDIRECTIONAL) is True or has_classifier(config):
        return False
    return not is_named_reranker(family, folder_names(config, files))


def gguf_only_writes(file: GgufFile) -> bool:
    name = file.metadata.get("general.architecture")
    family = gguf_family(name)
    if not family or file.metadata.get(f"{name}.pooling_type") or CLASSIFIER_TENSOR in file.tensors:
        return False
    return not is_named_reranker(family, gguf_names(file))


def has_classifier(config: Config) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def is_named_reranker(family: Family, names: Iterable[object]) -> bool:
    """Some rerankers' files are just like a chat model's, so only a name can tell."""
    form = reranker_form(family)
    return bool(form and any(re.search(form.name, str(name), re.IGNORECASE) for name in names))


def folder_names(config: Config, files: ModelFiles) -> Iterable[object]:
    folder = config.path.absolute().parent
    yield folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    yield config.get("_name_or_path")
    if (readme := config.path.with_name("README.md")).is_file():
        start = files.open(readme).read(0, _README_BYTES).decode(errors="replace")
        yield from re.findall(r"(?m)^# .*", start)[:1]


def gguf_names(file: GgufFile) -> Iterable[object]:
    return file.path.name, file.metadata.get("general.name"), file.metadata.get("general.basename")
