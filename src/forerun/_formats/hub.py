"""Fetches models from Hugging Face into its ordinary cache.

A fully cached model is used without the network, and without the slow import of the
download code.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from forerun._errors import ForerunError, ModelError
from forerun._formats.atomic import lack_of_space
from forerun._formats.gguf_names import gguf_models, part_names
from forerun._formats.hub_cache import Repository, hub_folder, whole_model
from forerun._formats.safetensors import INDEX, SINGLE, shard_names

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_CONFIG_FILES = ("config.json", "generation_config.json")
_EXTRA_FILES = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json")
_TEMPLATES = "additional_chat_templates/"
# Other tools may download a model without these, though they change its answers.
_OPTIONAL_FILES = (*_TOKENIZER_FILES, "generation_config.json")


class Unreachable(ModelError):
    """The network or the disk failed; the hub did not refuse the request."""

    reason = ""


def fetch(name: str, selector: str | None, *, progress: bool, weights: bool) -> Path:
    repository = Repository(name)
    snapshot = repository.newest()
    cached = whole_model(snapshot, selector, weights=weights) if snapshot else None
    if snapshot and cached and (selector or not weights or _is_meant(snapshot, cached)):
        return cached
    try:
        return download(name, selector, progress=progress, weights=weights)
    except ModelError:
        if cached := repository.find(selector, weights=weights):
            return cached
        raise


def download(name: str, selector: str | None, *, progress: bool, weights: bool = True) -> Path:
    """Asks the hub for the newest revision, and fetches its files that are not cached."""
    with _explained(name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not enough free disk space")  # the error says so
        return _download(Repository(name), selector, progress, weights)


def _absence_marker(snapshot: Path, file: str) -> Path:
    """Where the hub's cache notes that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file


def _mark_absent(snapshot: Path, files: Iterable[str]) -> None:
    for file in files:
        marker = _absence_marker(snapshot, file)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _is_absent(snapshot: Path, file: str) -> bool:
    return _absence_marker(snapshot, file).exists()


def _is_meant(snapshot: Path, model: Path) -> bool:
    """Whether a name with no `:file` means this cached model, and no optional file is missing."""
    if model.is_file():  # a GGUF file is used only if the repository has no safetensors
        return _is_absent(snapshot, SINGLE) and _is_absent(snapshot, INDEX)
    return all((model / file).exists() or _is_absent(snapshot, file) for file in _OPTIONAL_FILES)


def _download(repository: Repository, selector: str | None, progress: bool, weights: bool) -> Path:
    import huggingface_hub
    from tqdm import tqdm

    from forerun._formats.resume import fetch_blob

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: object, **keywords: object) -> None:
            keywords.pop("name", None)
            keywords |= {"disable": not progress, "leave": False}
            super().__init__(*args, **keywords)  # type: ignore[call-overload]

    def small(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file, tqdm_class=Bar))

    def large(wanted: list[str]) -> list[Path]:
        if absent := [file for file in wanted if file not in files]:
            raise ModelError(
                f"{name} lacks {absent[0]}, a part of the model; look for another copy"
            )
        paths = []
        for file in wanted:
            fetch_blob(repository, file, progress=progress)
            paths.append(small(file))
        return paths

    name = repository.name
    files = set(huggingface_hub.list_repo_files(name))
    has_weights = SINGLE in files or INDEX in files
    if selector is not None or (not has_weights and gguf_models(files)):
        model = _choose_gguf(name, files, selector)
        path = large(part_names(model))[0]
        _mark_absent(path.parents[model.count("/")], {SINGLE, INDEX} - files)
        return path
    if weights and not (has_weights and "config.json" in files):
        raise ModelError(f"{name} has no safetensors or GGUF model; look for a converted copy")

    # Weights come last, so that having them means having everything.
    templates = sorted(f for f in files if f.startswith(_TEMPLATES) and f.endswith(".jinja"))
    for file in templates:
        small(file)
    wanted = (*_EXTRA_FILES, *_CONFIG_FILES, *_TOKENIZER_FILES)
    paths = [small(file) for file in wanted if file in files]
    if not paths:
        raise ModelError(f"{name} has no tokenizer.json; name another source for the tokenizer")
    snapshot = paths[0].parent
    _mark_absent(snapshot, set(_OPTIONAL_FILES) - files)
    if weights:
        large([SINGLE] if SINGLE in files else shard_names(small(INDEX)))
    return snapshot


def _choose_gguf(name: str, files: Collection[str], selector: str | None) -> str:
    matches, ggufs = gguf_models(files, selector), gguf_models(files)
    if len(matches) == 1:
        return matches[0]
    if not ggufs:
        raise ModelError(f"{name} has no GGUF files; leave out ':{selector}'")
    problem = "several GGUF files" if matches else f"no GGUF file that matches {selector!r}"
    raise ModelError(
        f"{name} has {problem}; write {name}:FILE with one of {', '.join(matches or ggufs)}"
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ForerunError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then log in "
            "with `hf auth login` or set HF_TOKEN"
        ) from None
    except Exception as error:  # the hub lets the errors of its HTTP client through
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise ModelError(
                f"{name} is not a local path, and Hugging Face has no such model open to you; "
                "check the name, or log in with `hf auth login` if it is private"
            ) from None
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        remedy = "check the network and the free disk space"
        if full := lack_of_space(error):
            reason = f"{full} at {hub_folder()}: {getattr(error, 'strerror', '')}"
            remedy = "free some space or set HF_HUB_CACHE to another place"
        held = "" if Repository(name).folder.exists() else "is not on this machine and "
        failure = Unreachable(
            f"{name} {held}could not be downloaded ({reason}); {remedy}, then try again: a "
            "download carries on where it stopped"
        )
        failure.reason = reason
        raise failure from None
