"""The tokenizer and chat template that lie beside an exported file.

The files have their usual names, which other runtimes look for. If another model's files already
have those names, ours go in a folder named after the export.
"""

import contextlib
import hashlib
import json
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.atomic import Changes, changing
from forerun._formats.handles import ModelFiles
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

# Every file and folder that vocabulary_from_folder reads.
_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)


def fingerprint(vocabulary: Vocabulary) -> str:
    return _digest(sorted(vocabulary.tokenizer.get_vocab().items()))


def template_fingerprint(vocabulary: Vocabulary) -> str | None:
    """A digest of the chat templates and named tokens, or None if there is no template."""
    if not (templates := _sound_templates(vocabulary)):
        return None
    return _digest([sorted(templates.items()), sorted(vocabulary.named_tokens.items())])


def tokenizer_folder(export: Path) -> Path:
    return _own_folder(export) if _own_folder(export).is_dir() else export.parent


def write_beside(
    export: Path, vocabulary: Vocabulary, changes: Changes | None = None
) -> list[Path]:
    """Writes the files into one folder and returns them. It never replaces another model's.

    They appear with the other `changes`, or else at once.
    """
    if changes is None:
        with changing() as changes:
            return write_beside(export, vocabulary, changes)
    files, folder = _files(vocabulary), export.parent
    if not _own_folder(export).exists():
        with contextlib.suppress(ModelError), ModelFiles() as present:
            if _files(vocabulary_from_folder(folder, present)) == files:
                return [folder / name for name in _NAMES if (folder / name).exists()]
    if _own_folder(export).exists() or any((folder / name).exists() for name in _NAMES):
        folder = _own_folder(export)
        changes.make_folder(folder)
    for name, text in files.items():
        if text is None:
            changes.delete(folder / name)
        else:
            changes.stand_in(folder / name).write_text(text, encoding="utf-8", newline="\n")
    return [folder / name for name, text in files.items() if text is not None]


def read_beside(export: Path, expected: str | None, files: ModelFiles | None = None) -> Vocabulary:
    """`expected` is the tokenizer's fingerprint as the export recorded it, if it did."""
    folder = tokenizer_folder(export)
    remedy = "name the model that it came from with the tokenizer option (--tokenizer)"
    if not (folder / "tokenizer.json").exists():
        raise ModelError(f"there is no tokenizer.json beside {export}; put it there, or {remedy}")
    vocabulary = vocabulary_from_folder(folder, files)
    if expected and fingerprint(vocabulary) != expected:
        raise ModelError(
            f"the tokenizer.json in {folder} is not the one that {export.name} was exported with; "
            + remedy
        )
    return vocabulary


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _sound_templates(vocabulary: Vocabulary) -> dict[str, str]:
    return {k: v for k, v in vocabulary.templates.items() if not isinstance(v, BrokenTemplate)}


def _own_folder(export: Path) -> Path:
    return export.with_name(f"{export.name}.tokenizer")


def _files(vocabulary: Vocabulary) -> dict[str, str | None]:
    """Each file's text by its name, or None for a file that this vocabulary does not need."""
    config: dict[str, object] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= sorted(vocabulary.named_tokens.items())
    templates = _sound_templates(vocabulary)
    only = templates.pop("default") if list(templates) == ["default"] else None
    if templates:
        config["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    return {
        "tokenizer.json": vocabulary.tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(config, indent=2) + "\n",
        "chat_template.jinja": only,
    }
