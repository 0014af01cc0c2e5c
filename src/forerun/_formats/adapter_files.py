"""From what the user typed to a LoRA adapter on this machine, and from that to its base model."""

import os
import re
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.gguf import gguf_says, read_gguf
from forerun._formats.handles import ModelFiles
from forerun._formats.names import ADAPTER_CONFIG, HubName, parse_hub_name
from forerun._formats.ollama_store import only_layer
from forerun._formats.safetensors import INDEX, SINGLE
from forerun._formats.source import is_program, local_path, locate

_PAGE = re.compile(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)/?")
_SNAPSHOT = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")


class NoBase(ModelError):
    """An adapter does not lead to its base model."""


def locate_adapter(source: str, *, progress: bool) -> Path:
    """A folder with adapter_config.json, or a file that should be GGUF. Downloaded if need be."""
    return only_layer(locate(source, progress=progress, kind="adapter"), "adapter")


def is_adapter(path: Path, files: ModelFiles) -> bool:
    """Quickly, for what was named as a model."""
    if path.is_dir():
        return is_peft_folder(path)
    return not is_program(path) and gguf_says(path, "general.type", "adapter", files)


def is_peft_folder(path: Path) -> bool:
    """One that has a whole model too is that model."""
    there = [os.path.lexists(path / name) for name in (ADAPTER_CONFIG, SINGLE, INDEX)]
    return there == [True, False, False]


def base_of(name: str, adapter: Path, files: ModelFiles) -> str:
    """The source of the model that an adapter was trained on. `name` is for messages."""
    revision = None
    if adapter.is_dir():
        config = read_json(adapter / ADAPTER_CONFIG, files)
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
    else:
        base = read_gguf(adapter, files).metadata.get("general.base_model.0.repo_url")
    if not (isinstance(base, str) and (base := base.strip())):
        raise no_base(name, "does not name its base model")
    if page := _PAGE.fullmatch(base):
        base = page[1]
    # A relative path began at the folder of the training run, which often holds the adapter too.
    for path in (base, *(str(at / base) for at in adapter.absolute().parents[:2])):
        if (found := local_path(path)) and not found.samefile(adapter):
            return str(found.absolute())
    if cached := _SNAPSHOT.search(base):  # of another machine's cache
        return str(HubName(cached[1].replace("--", "/"), revision=cached[2]))
    if not (parsed := parse_hub_name(base)) or parsed.selector:
        raise no_base(name, f"names {base} as its base model, a path that this machine lacks")
    if revision not in (None, "", "main"):
        parsed = parsed._replace(revision=str(revision))
    return str(parsed)


def no_base(name: str, problem: str) -> NoBase:
    return NoBase(
        f"{name} is a LoRA adapter that {problem}; name its base as the model, and give the "
        "adapter as the lora option"
    )
