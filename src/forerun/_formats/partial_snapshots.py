"""Whether a cached folder model has all the files that decide its answers.

Other programs fetch only what they read, and so did earlier releases. The cache notes each file
that was asked for and that a revision lacks, so any other may be waiting on the hub.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.folder_names import PREPROCESSOR, SENTENCE_FILES, TOKENIZER_FILES
from forerun._formats.hub_cache import source_of

_USUAL_FILES = (*TOKENIZER_FILES, "generation_config.json")
OPTIONAL_FILES = (*_USUAL_FILES, PREPROCESSOR, *SENTENCE_FILES)
_GENERATES = re.compile("CausalLM|ConditionalGeneration|LMHead")


def mark_absent(snapshot: Path, files: Iterable[str]) -> None:
    for file in files:
        marker = _marker(snapshot, file)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_absent(snapshot: Path, file: str) -> bool:
    return _marker(snapshot, file).exists()


def is_complete(snapshot: Path) -> bool:
    """Complete enough not to ask the hub. A model that lacks only its picture settings is."""
    if _unknown(snapshot, _USUAL_FILES):
        return False
    return not (_unknown(snapshot, SENTENCE_FILES) and _may_embed(snapshot))


def unfetched(folder: Path, *files: str) -> str | None:
    """If it is a download that may have left one of these on the hub, words for that remedy."""
    folder = folder.absolute()
    if (source := source_of(folder)) and (lacking := _unknown(folder, files)):
        return f"it was downloaded without {lacking[0]}; run `forerun download {source}`"
    return None


def unfetched_modules(folder: Path) -> str | None:
    """As `unfetched`, for the files that say how a model embeds, if it seems made for that."""
    remedy = unfetched(folder, *reversed(SENTENCE_FILES))
    return remedy if remedy and _may_embed(folder.absolute()) else None


def _marker(snapshot: Path, file: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file


def _unknown(snapshot: Path, files: Iterable[str]) -> list[str]:
    return [f for f in files if not ((snapshot / f).exists() or is_absent(snapshot, f))]


def _may_embed(snapshot: Path) -> bool:
    """Some embedding models have a chat model's config, so that only their names tell."""
    if re.search("embed|rerank", snapshot.parent.parent.name.rpartition("--")[2], re.IGNORECASE):
        return True
    with contextlib.suppress(ModelError):  # which opening it reports
        classes = read_json(snapshot / "config.json").get("architectures")
        return bool(classes) and not _GENERATES.search(str(classes))
    return False
