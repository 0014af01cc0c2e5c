"""Opens a model's checkpoint, vocabulary and draft model, without reading any weights.

The weights are read later, through the handles that these functions leave in `files`.
"""

import dataclasses
from pathlib import Path

from forerun._api.adapters import with_adapters
from forerun._api.vision import with_vision
from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile, read_gguf_parts
from forerun._formats.handles import ModelFiles
from forerun._formats.ollama_store import is_manifest, weights_at
from forerun._formats.source import is_program, locate
from forerun._models.checkpoint import Checkpoint
from forerun._models.from_folder import open_folder
from forerun._models.from_gguf import open_gguf
from forerun._models.network import Network
from forerun._models.ollama_gguf import as_llama_cpp
from forerun._settings.options import LoadOptions
from forerun._text.beside import read_beside
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import require_known_tokenizer, vocabulary_from_gguf
from forerun._text.vocabulary import Vocabulary


def open_model(
    path: Path, options: LoadOptions, files: ModelFiles
) -> tuple[Checkpoint, Vocabulary]:
    """The config, the weights and the tokenizer, as they all were at one moment."""
    with files.together():
        checkpoint = open_checkpoint(path, options.context, files)
        vocabulary = open_vocabulary(checkpoint.files, options, files)
    vocabulary.default_system = checkpoint.system
    return checkpoint, vocabulary


def equipped(
    checkpoint: Checkpoint, vocabulary: Vocabulary | None, options: LoadOptions, files: ModelFiles
) -> Checkpoint:
    """With the picture encoder and the adapters that a load gives it."""
    checkpoint = with_adapters(with_vision(checkpoint, options, files), options, files)
    if vocabulary:
        vocabulary.vision = checkpoint.network.vision
    return checkpoint


def open_checkpoint(path: Path, context: int | None, files: ModelFiles) -> Checkpoint:
    if is_program(path):
        raise ModelError(
            f"{path} is an exported program, which can only be run as the main model; name the "
            "folder or GGUF file that it came from"
        )
    if is_manifest(path):
        from forerun._models.from_ollama import open_ollama

        return open_ollama(path, context, files)
    return (open_folder if path.is_dir() else open_gguf)(path, context, files)


def require_vocabulary(checkpoint: Checkpoint, files: ModelFiles) -> None:
    """That it has a tokenizer of a known kind. To build that would take far longer."""
    if isinstance(checkpoint.files, GgufFile):
        require_known_tokenizer(checkpoint.files)
    elif not files.exists(checkpoint.files / "tokenizer.json"):
        vocabulary_from_folder(checkpoint.files, files)  # which says what is missing


def open_vocabulary(
    source: Path | GgufFile, options: LoadOptions, files: ModelFiles, fingerprint: str | None = None
) -> Vocabulary:
    """The vocabulary of the `tokenizer` option, or else the model's own."""
    if options.tokenizer:
        path = locate(options.tokenizer, progress=bool(options.progress), weights=False)
        source, fingerprint = path, None
        if not (path.is_dir() or is_program(path)):
            source = as_llama_cpp(read_gguf_parts(weights_at(path), files))[0]
    if not isinstance(source, Path):
        return vocabulary_from_gguf(source)
    if is_program(source):
        return read_beside(source, fingerprint, files)
    return vocabulary_from_folder(source, files)


def open_drafts(
    name: str, vocabulary: Vocabulary, options: LoadOptions, files: ModelFiles
) -> list[Network]:
    """The draft model's network, if there is one."""
    if not options.draft_model:
        return []
    path = locate(options.draft_model, progress=bool(options.progress))
    draft, its_vocabulary = open_model(path, dataclasses.replace(options, context=None), files)
    # GGUF files fill their spare rows with tokens named [PAD<id>].
    ours, theirs = (
        {(token, id) for token, id in v.tokenizer.get_vocab().items() if token != f"[PAD{id}]"}
        for v in (vocabulary, its_vocabulary)
    )
    if ours != theirs:
        raise ModelError(
            f"the draft model {options.draft_model} has another vocabulary than {name} "
            f"({len(theirs - ours):,} of its {len(theirs):,} tokens differ); "
            "choose a smaller model with the same tokenizer"
        )
    return [draft.network]
