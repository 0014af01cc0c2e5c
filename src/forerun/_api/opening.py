"""Opens a model's checkpoint, vocabulary and draft model, without reading any weights."""

from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.source import is_program, locate
from forerun._models.checkpoint import Checkpoint
from forerun._models.from_folder import open_folder
from forerun._models.from_gguf import open_gguf
from forerun._models.network import Network
from forerun._settings.options import LoadOptions
from forerun._text.beside import read_beside
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf
from forerun._text.vocabulary import Vocabulary


def open_checkpoint(path: Path, context: int | None) -> Checkpoint:
    if is_program(path):
        raise ModelError(
            f"{path} is an exported program, which can only be run as the main model; name the "
            "folder or GGUF file that it came from"
        )
    return open_folder(path, context) if path.is_dir() else open_gguf(path, context)


def open_vocabulary(
    files: Path | GgufFile, options: LoadOptions, fingerprint: str | None = None
) -> Vocabulary:
    """The vocabulary of the `tokenizer` option, or else the model's own."""
    if options.tokenizer:
        path = locate(options.tokenizer, progress=bool(options.progress), weights=False)
        files, fingerprint = path if path.is_dir() or is_program(path) else read_gguf(path), None
    if not isinstance(files, Path):
        return vocabulary_from_gguf(files)
    return read_beside(files, fingerprint) if is_program(files) else vocabulary_from_folder(files)


def open_drafts(name: str, vocabulary: Vocabulary, options: LoadOptions) -> list[Network]:
    """The draft model's network, if there is one."""
    if not options.draft_model:
        return []
    draft = open_checkpoint(locate(options.draft_model, progress=bool(options.progress)), None)
    # GGUF files fill their spare rows with tokens named [PAD<id>].
    ours, theirs = (
        {(token, id) for token, id in v.tokenizer.get_vocab().items() if token != f"[PAD{id}]"}
        for v in (vocabulary, open_vocabulary(draft.files, options))
    )
    if ours != theirs:
        raise ModelError(
            f"the draft model {options.draft_model} has another vocabulary than {name} "
            f"({len(theirs - ours):,} of its {len(theirs):,} tokens differ); "
            "choose a smaller model with the same tokenizer"
        )
    return [draft.network]
