"""Digests of the files that decide a job's answers. They ignore where the files lie."""

import dataclasses
import hashlib
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from forerun._api.fetching import fetch_with_base, require_readable
from forerun._api.opening import open_checkpoint
from forerun._api.vision import with_vision
from forerun._batch.requests import Recipe
from forerun._formats.adapter_files import locate_adapter
from forerun._formats.folder_names import ADAPTER_WEIGHTS, MODULES
from forerun._formats.handles import ModelFiles
from forerun._formats.names import ADAPTER_CONFIG
from forerun._formats.source import is_program, locate, weights_beside
from forerun._models.network import files_of
from forerun._progress import wanted
from forerun._settings.options import LoadOptions, resolve_options
from forerun._text.beside import tokenizer_folder

# Half-finished jobs depend on these lists and their order, so they may not change.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.*")
_MODEL_FILES = ("*.safetensors", "config.json", "generation_config.json", *_TOKENIZER_FILES)
_OTHER_FILES = (
    *("*processor_config.json", "additional_chat_templates/*.jinja", "special_tokens_map.json"),
    *("vocab.txt", "added_tokens.json"),
    *(MODULES, "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]*_*/*.json", "[0-9]*_*/*.safetensors", "[0-9]*_*/vocab.txt"),  # modules' folders
)
_SAMPLES, _SAMPLE_BYTES = 256, 16384  # read from each file, however large it is


class Fingerprints(NamedTuple):
    model: str  # as the first release had it
    companions: str  # what that leaves out
    adapters: str | dict[str, str] | None


def fetched(recipe: Recipe) -> tuple[Path, LoadOptions]:
    """The model, downloaded if need be. For an adapter, its base and options that have it."""
    progress = wanted(recipe.options.get("progress"))
    options = resolve_options({**recipe.options, "progress": progress, "draft_model": None})
    return fetch_with_base(recipe.model, options, require_readable)


def fingerprints(recipe: Recipe) -> Fingerprints:
    model, options = fetched(recipe)
    progress = bool(options.progress)
    files = _files(model, _MODEL_FILES)
    if options.tokenizer:
        files += _files(
            locate(options.tokenizer, progress=progress, weights=False), _TOKENIZER_FILES
        )
    elif is_program(model):
        files += _files(tokenizer_folder(model), _TOKENIZER_FILES)

    def of_adapter(source: str) -> str:
        path = locate_adapter(source, progress=progress)
        return digest(_files(path, (ADAPTER_CONFIG, ADAPTER_WEIGHTS)))

    adapters: str | dict[str, str] | None
    if isinstance(options.lora, dict):
        adapters = {name: of_adapter(source) for name, source in sorted(options.lora.items())}
    else:
        adapters = of_adapter(options.lora) if options.lora else None
    return Fingerprints(digest(files), digest(_companions(model, options)), adapters or None)


def digest(paths: Iterable[Path]) -> str:
    hashed = hashlib.sha256()
    for path in paths:
        with ModelFiles() as handles:
            file = handles.open(path)
            hashed.update(file.size.to_bytes(8))
            for start in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
                hashed.update(file.read(start, _SAMPLE_BYTES))
    return hashed.hexdigest()


def _companions(model: Path, options: LoadOptions) -> list[Path]:
    """Of a GGUF file: its later parts, and the mmproj file that a load would choose."""
    if model.is_dir():
        return _files(model, _OTHER_FILES)
    if is_program(model):
        return []
    with ModelFiles() as files:
        native = dataclasses.replace(LoadOptions(backend="native"), mmproj=options.mmproj)
        network = with_vision(open_checkpoint(model, None, files), native, files).network
        used = [*network.files, *(files_of(network.vision.weights) if network.vision else ())]
        return [path for path in dict.fromkeys(file.path for file in used) if path != model]


def _files(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    if path.is_dir():
        order = operator.attrgetter("parts")  # on Windows, paths sort without regard to case
        return [file for pattern in patterns for file in sorted(path.glob(pattern), key=order)]
    weights = weights_beside(path)
    return [path, weights] if weights.is_file() else [path]
