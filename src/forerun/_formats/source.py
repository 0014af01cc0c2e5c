"""From what the user typed to a folder or a file on this machine."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from forerun._errors import ModelError
from forerun._formats.gguf_names import distinct_models

if TYPE_CHECKING:
    from forerun._formats.hub import Offer

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<file>.+))?", re.ASCII)
_PROGRAM_ENDINGS = (".onnx", ".pte")
_FILE_ENDINGS = (".gguf", ".safetensors", ".json", *_PROGRAM_ENDINGS)


def is_program(path: Path) -> bool:
    """Whether a file is an export for another runtime."""
    return path.suffix.lower() in _PROGRAM_ENDINGS and not path.is_dir()


def weights_beside(program: Path) -> Path:
    """Where an ONNX graph keeps weights that are too large for it."""
    return program.with_name(f"{program.name}.data")


def find(source: str, *, weights: bool = True) -> "Path | Offer":
    """A model's folder or single file, or what the hub offers. A local path wins over a name."""
    if path := local_model(source, weights=weights):
        return path
    from forerun._formats import hub

    return hub.find(*hub_name(source), weights=weights)


def locate(source: str, *, progress: bool, weights: bool = True) -> Path:
    """As `find`, downloaded if need be. `_api.fetching` checks a model before it does that."""
    if isinstance(found := find(source, weights=weights), Path):
        return found
    from forerun._formats import hub

    return hub.download_or_earlier(found, progress=progress)


def locate_offline(source: str, *, weights: bool = True) -> Path:
    """As `locate`, for a model that is on this machine already."""
    from forerun._formats.hub_cache import Repository

    if path := local_model(source, weights=weights):
        return path
    name, selector = hub_name(source)
    repository = Repository(name)
    if path := repository.find(selector, weights=weights):
        return path
    if len(models := distinct_models(repository.file_names(), selector)) > 1:
        raise ModelError(
            f"{name} has several GGUF files; write {name}:FILE with one of {', '.join(models)}"
        )
    raise ModelError(
        f"{source} is not on this machine, or only in part; fetch it with "
        f"`forerun download {source}`"
    )


def local_path(source: str) -> Path | None:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's version raises for a bad user
    return path if os.path.exists(path) else None  # noqa: PTH110 - and this one for a long name


def local_model(source: str, *, weights: bool = True) -> Path | None:
    path = local_path(source)
    if path is None:
        return None
    if not path.is_dir():
        return path.parent if path.suffix in (".safetensors", ".json") else path
    if not weights and (path / "tokenizer.json").exists():
        return path
    models = distinct_models([file.name for file in path.glob("*")])
    kind = "GGUF files" if models else "exported programs"
    if not (path / "config.json").exists():
        models = models or sorted(file.name for file in path.glob("*") if is_program(file))
    if not models or any(path.glob("*.safetensors")):
        return path
    if len(models) > 1:
        raise ModelError(f"{path} holds several {kind}; name one of {', '.join(models)}")
    return path / models[0]


def hub_name(source: str) -> tuple[str, str | None]:
    """The repository, and what follows its colon."""
    if re.match("https?://", source):
        page = re.match(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", source)
        raise ModelError(
            f"{source} is a URL; give a path, or a Hugging Face name such as "
            + (page[1] if page else "owner/model")
        )
    match = _HUB_NAME.fullmatch(source)
    # The cache writes a name's slash as "--", so the hub allows no "--" in a name.
    if not match or match["name"].lower().endswith(_FILE_ENDINGS) or "--" in match["name"]:
        raise ModelError(
            f"there is no file or folder {source}; give a path that exists, or a Hugging Face "
            "name such as owner/model"
        )
    return match["name"], match["file"]
