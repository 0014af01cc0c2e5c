"""From what the user typed to a folder or a file on this machine."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from forerun._errors import ModelError
from forerun._formats.gguf_names import distinct_models
from forerun._formats.local_companions import local_adapter, local_mmproj
from forerun._formats.mmproj_names import distinct_mmprojs
from forerun._formats.names import (
    ADAPTER_CONFIG,
    PROGRAM_ENDINGS,
    HubName,
    Kind,
    hub_name,
    names_the_hub,
    program_of,
)

if TYPE_CHECKING:
    from forerun._formats.hub import Offer

_offline = ContextVar("offline", default=False)


def is_program(path: Path) -> bool:
    """Whether a file is an export for another runtime."""
    return path.suffix.lower() in PROGRAM_ENDINGS and not path.is_dir()


def weights_beside(program: Path) -> Path:
    """Where an ONNX graph keeps weights that are too large for it."""
    return program.with_name(f"{program.name}.data")


def resolve(source: str, *, weights: bool = True, kind: Kind = "model") -> Path | HubName:
    """A path of the user's or in another program's store; or else what to look for on the hub."""
    if kind != "model" and (path := local_path(source)):
        return local_adapter(path) if kind == "adapter" else local_mmproj(path)
    if path := local_model(source, weights=weights):
        return path
    if program_of(source) or names_the_hub(source) or not has_owner(source):
        from forerun._formats.local_models import full_source, locate_stored

        if program := program_of(source := full_source(source)):
            return locate_stored(source, program)
    return hub_name(source)


def has_owner(source: str) -> bool:
    return "/" in source.partition(":")[0].partition("@")[0]


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Meanwhile this thread finds only what is on this machine, and never asks the hub."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def find(source: str, *, weights: bool = True, kind: Kind = "model") -> "Path | Offer":
    """A model's folder or single file, or what the hub offers. A local path wins over a name."""
    if _offline.get():
        return locate_offline(source, weights=weights, kind=kind)
    if isinstance(found := resolve(source, weights=weights, kind=kind), Path):
        return found
    from forerun._formats import hub

    with as_short_name(found):
        return hub.find(*found, weights=weights, kind=kind)


@contextlib.contextmanager
def as_short_name(name: HubName) -> Iterator[None]:
    """If the hub gives nothing for a name with no owner, a local model was probably meant."""
    from forerun._formats.hub_errors import NotOnHub, Unavailable, Unreachable

    try:
        yield
    except (NotOnHub, Unreachable) as error:
        if has_owner(name.name):
            raise
        from forerun._formats.local_models import unknown_name

        hub = ", and Hugging Face has no such model open to you"
        if isinstance(error, Unreachable):
            hub = f", and it could not be downloaded ({error.reason}; {error.remedy})"
        raise Unavailable(unknown_name(str(name), hub)) from None


def locate(source: str, *, progress: bool, weights: bool = True, kind: Kind = "model") -> Path:
    """As `find`, downloaded if need be. `_api.fetching` checks a model before it does that."""
    if isinstance(found := find(source, weights=weights, kind=kind), Path):
        return found
    from forerun._formats import hub

    return hub.download_or_earlier(found, progress=progress)


def locate_offline(source: str, *, weights: bool = True, kind: Kind = "model") -> Path:
    """As `locate`, for a model that is on this machine already."""
    from forerun._formats.hub_cache import Repository

    if isinstance(found := resolve(source, weights=weights, kind=kind), Path):
        return found
    repository = Repository(found.name, found.revision)
    if path := repository.find(found.selector, weights=weights, kind=kind):
        return path
    choices = distinct_mmprojs if kind == "mmproj" else distinct_models
    if len(models := choices(repository.file_names(), found.selector)) > 1:
        name = repository.source()
        raise ModelError(
            f"{name} has several GGUF files; write {name}:FILE with one of {', '.join(models)}"
        )
    if not has_owner(found.name) and not repository.folder.exists():
        from forerun._formats.local_models import unknown_name

        raise ModelError(unknown_name(source))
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
    if not weights and any((path / file).exists() for file in ("tokenizer.json", ADAPTER_CONFIG)):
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
