"""Opens a model's checkpoint, vocabulary and draft model, without reading any weights.

The weights are read later, through the handles that these functions leave in `files`.
"""

import dataclasses
import functools
from pathlib import Path

from forerun._api.adapter_base import adapter_vocabulary
from forerun._api.adapters import with_adapters
from forerun._api.vision import with_vision
from forerun._errors import ModelError
from forerun._formats.adapter_files import is_adapter
from forerun._formats.gguf import GgufFile, read_gguf_parts
from forerun._formats.handles import ModelFiles
from forerun._formats.ollama_store import is_manifest, weights_at
from forerun._formats.partial_snapshots import unfetched_modules
from forerun._formats.source import is_program, locate
from forerun._models.checkpoint import Checkpoint
from forerun._models.from_folder import open_folder
from forerun._models.from_gguf import open_gguf
from forerun._models.network import Network
from forerun._models.ollama_gguf import as_llama_cpp
from forerun._models.retrieval import folder_only_writes, is_encoder, recipe_of, unable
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
    if is_encoder(checkpoint):
        from forerun._api.encoder_plan import check_options

        check_options(checkpoint, options)
        return checkpoint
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
    if not path.is_dir():
        return open_gguf(path, context, files)
    if not folder_only_writes(path, files):
        from forerun._models.retrieval.from_folder import open_retrieval_folder

        return open_retrieval_folder(path, context, files)
    checkpoint, remedy = open_folder(path, context, files), unfetched_modules(path)
    return unable(checkpoint, remedy) if remedy else checkpoint


def require_language_model(checkpoint: Checkpoint, who: str) -> None:
    """For what needs a model that writes text."""
    if (recipe := recipe_of(checkpoint)) and not recipe.writes:
        what = "an embedding model" if recipe.use == "embedding" else "a reranker"
        raise ModelError(f"{who} needs a model that writes text, but this is {what}")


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
        if path.is_dir() and is_adapter(path, files):
            plain = dataclasses.replace(options, tokenizer=None)
            of_base = functools.partial(open_vocabulary, source, plain, files, fingerprint)
            return adapter_vocabulary(path, of_base, files)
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
    require_language_model(draft, "draft_model")
    if draft.adapter:
        raise ModelError(
            f"the draft model {options.draft_model} has a LoRA adapter, which a draft model cannot "
            "use; name its base model"
        )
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
