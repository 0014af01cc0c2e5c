"""Ollama's store, which is only ever read.

A store has blobs/sha256-DIGEST, and a JSON file manifests/HOST/NAMESPACE/MODEL/TAG that lists each
model's layers. Later releases write to manifests-v2/, where a manifest may be a list of builds.
Several names may share their weights and differ in their parameters, so it is the manifest's path
that stands for a model.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.handles import ModelFiles
from forerun._formats.names import FILE_ENDINGS, split_tag

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # as its installer for Linux sets it up
_TREES = ("manifests-v2", "manifests")  # the first wins
_HOSTS = ("registry.ollama.ai", "ollama.com")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


class Manifest(NamedTuple):
    source: str
    layers: dict[str, list[Path]]  # the blobs of each kind, such as "model" or "params"

    @property
    def weights(self) -> list[Path]:
        """The parts of its GGUF model."""
        return self.layers["model"]

    def layer(self, kind: str) -> Path | None:
        return next(iter(self.layers.get(kind, ())), None)


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen))]  # noqa: PTH111 - Path's version may raise
    own = Path(os.path.expanduser("~/.ollama/models"))  # noqa: PTH111
    return [own, _SERVICE_STORE] if _SERVICE_STORE.is_absolute() else [own]  # it has no drive


def manifests() -> dict[str, Path]:
    """By source. Folders that cannot be read are passed over."""
    found: dict[str, Path] = {}
    for store in stores():
        for tree in _TREES:
            with contextlib.suppress(OSError):
                for path in sorted(store.glob(f"{tree}/*/*/*/[!.]*")):
                    if os.path.isfile(path):  # noqa: PTH113 - Path's version may raise
                        found.setdefault(_source_at(path), path)
    return found


def find_manifest(name: str) -> Path | None:
    """`name` is as ollama takes it, in any case."""
    model, tag = split_tag(name.lower())
    parts = [_HOSTS[0], "library"][: max(0, 2 - model.count("/"))] + model.split("/")
    if len(parts) != 3:
        return None
    wanted = _source(parts[0], parts[1], parts[2], tag).replace(":huggingface.co/", ":hf.co/")
    for source, path in manifests().items():
        if source.lower().replace(":huggingface.co/", ":hf.co/") == wanted:
            return path
    return None


def unreadable_stores() -> Iterator[Path]:
    for store in stores():
        for tree in _TREES:
            try:
                os.listdir(store / tree)  # noqa: PTH208 - iterdir would not raise until it is read
            except PermissionError:
                yield store
                break
            except OSError:
                continue


def is_manifest(path: Path) -> bool:
    parts = path.absolute().parts
    return len(parts) > 5 and parts[-5] in _TREES and _is_no_model_file(path)


def read_manifest(path: Path, files: ModelFiles) -> Manifest:
    """Raises for a model that has no GGUF weights, or not all of its blobs."""
    blobs, source = path.absolute().parents[4] / "blobs", _source_at(path.absolute())
    again = f"run `ollama pull {source.partition(':')[2]}` again"

    def blob(entry: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(entry["digest"])):
            raise ValueError
        return blobs / f"sha256-{digest[1]}"

    def layers_of(build: dict[str, Any]) -> dict[str, list[Path]]:
        if "digest" in build and not build.get("layers"):  # a list has all builds, pulled or not
            build = read_json(blob(build), files, optional=True)
        layers: dict[str, list[Path]] = {}
        for layer in build.get("layers") or ():
            layers.setdefault(layer["mediaType"].removeprefix(_LAYER), []).append(blob(layer))
        return layers

    whole = read_json(path, files)
    try:
        # A "ggml" build is the original that ollama keeps after converting it for llama.cpp.
        builds = sorted(whole.get("manifests") or [whole], key=lambda b: b.get("runner") == "ggml")
        choices = [layers for layers in map(layers_of, builds) if layers]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"the manifest of {source}, {path}, is damaged; {again}") from None
    if not (ggufs := [layers for layers in choices if "model" in layers]):
        if any("tensor" in layers for layers in choices):
            raise ModelError(
                f"{source} is a build for MLX, which is not supported; pull a GGUF build of it"
            )
        raise ModelError(
            f"{source} has no weights on this machine, as with ollama's cloud models; "
            "choose another tag"
        )
    for layers in ggufs:
        if all(map(files.exists, layers["model"])):
            return Manifest(source, layers)
    raise ModelError(f"the weights of {source} are missing from {blobs}; {again}")


def weights_at(path: Path) -> list[Path]:
    """The files that a manifest stands for. Any other path stands for itself."""
    if not is_manifest(path):
        return [path]
    with ModelFiles() as files:
        return read_manifest(path, files).weights


def only_layer(path: Path, kind: str) -> Path:
    """A manifest's "adapter" or "projector". Any other path stands for itself."""
    if not is_manifest(path):
        return path
    with ModelFiles() as files:
        manifest = read_manifest(path, files)
    if not (blob := manifest.layer(kind)):
        raise ModelError(
            f"{manifest.source} has no {kind} as a file of its own; name another source"
        )
    return blob


def _is_no_model_file(path: Path) -> bool:
    """Tells it from a model of the user's that happens to lie in such a folder."""
    with contextlib.suppress(OSError):
        if path.is_file() and not path.name.lower().endswith(FILE_ENDINGS):
            with path.open("rb") as file:
                return file.read(4) != b"GGUF"
    return False


def _source_at(path: Path) -> str:
    host, namespace, model, tag = path.parts[-4:]
    return _source(host.replace("%3A", ":"), namespace, model, tag)


def _source(host: str, namespace: str, model: str, tag: str) -> str:
    """With the name that `ollama list` shows."""
    if host.lower() not in _HOSTS:
        return f"ollama:{host}/{namespace}/{model}:{tag}"
    owner = "" if namespace.lower() == "library" else f"{namespace}/"
    return f"ollama:{owner}{model}:{tag}"
