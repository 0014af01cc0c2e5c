"""Models from Hugging Face, in its ordinary cache.

A model that is there whole is used without the network, and without the slow import of the
download code.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from forerun._errors import ForerunError, ModelError
from forerun._formats.safetensors import INDEX, SINGLE, shard_names

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_CONFIG_FILES = ("config.json", "generation_config.json")
_EXTRA_FILES = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json")
# Other tools may download a model without these, though they change its answers.
_OPTIONAL_FILES = ("tokenizer_config.json", "generation_config.json")


def fetch(name: str, selector: str | None, *, progress: bool, weights: bool) -> Path:
    snapshot = _cached_snapshot(name)
    cached = _usable(snapshot, selector, weights) if snapshot else None
    if cached and (cached.is_file() or not weights or _has_optional_files(cached)):
        return cached
    try:
        with _explained(name):
            return _download(name, selector, progress, weights)
    except ModelError:
        if cached:
            return cached
        raise


def _cached_snapshot(name: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    with contextlib.suppress(OSError):
        return repository / "snapshots" / (repository / "refs/main").read_text().strip()
    return None


def _usable(snapshot: Path, selector: str | None, weights: bool) -> Path | None:
    files = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
    if selector is None and "tokenizer.json" in files:
        shards = shard_names(snapshot / INDEX) if INDEX in files else [SINGLE]
        return snapshot if not weights or files >= {"config.json", *shards} else None
    matches = _matching_ggufs(files, selector)
    return snapshot / matches[0] if len(matches) == 1 else None


def _absence_marker(snapshot: Path, file: str) -> Path:
    """Where the hub's cache notes that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file


def _has_optional_files(snapshot: Path) -> bool:
    return all(
        (snapshot / file).exists() or _absence_marker(snapshot, file).exists()
        for file in _OPTIONAL_FILES
    )


def _matching_ggufs(files: Collection[str], selector: str | None) -> list[str]:
    """The GGUF files that a file name, or a type such as Q4_K_M, picks out."""
    ggufs = sorted(f for f in files if f.lower().endswith(".gguf") and "mmproj" not in f.lower())
    if selector is None:
        return ggufs
    if selector in ggufs:
        return [selector]
    ending = re.compile(rf"(^|[-._/]){re.escape(selector)}(\.gguf)?$", re.IGNORECASE)
    return [file for file in ggufs if ending.search(file)]


def _download(name: str, selector: str | None, progress: bool, weights: bool) -> Path:
    import huggingface_hub
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: object, **keywords: object) -> None:
            keywords.pop("name", None)
            keywords |= {"disable": not progress, "leave": False}
            super().__init__(*args, **keywords)  # type: ignore[call-overload]

    def download(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file, tqdm_class=Bar))

    files = set(huggingface_hub.list_repo_files(name))
    has_weights = SINGLE in files or INDEX in files
    if selector is not None or (not has_weights and _matching_ggufs(files, None)):
        return download(_choose_gguf(name, files, selector))
    if weights and not (has_weights and "config.json" in files):
        raise ModelError(f"{name} has no safetensors or GGUF model; look for a converted copy")

    # Weights come last, so that having them means having everything.
    wanted = (*_EXTRA_FILES, *_CONFIG_FILES, *_TOKENIZER_FILES)
    small = [download(file) for file in wanted if file in files]
    if not small:
        raise ModelError(f"{name} has no tokenizer.json; name another source for the tokenizer")
    snapshot = small[0].parent
    for file in set(_OPTIONAL_FILES) - files:
        marker = _absence_marker(snapshot, file)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    if weights:
        for file in [SINGLE] if SINGLE in files else shard_names(download(INDEX)):
            download(file)
    return snapshot


def _choose_gguf(name: str, files: Collection[str], selector: str | None) -> str:
    matches, ggufs = _matching_ggufs(files, selector), _matching_ggufs(files, None)
    if len(matches) == 1:
        return matches[0]
    if not ggufs:
        raise ModelError(f"{name} has no GGUF files; leave out ':{selector}'")
    problem = "several GGUF files" if matches else f"no GGUF file that matches {selector!r}"
    raise ModelError(f"{name} has {problem}; write {name}:FILE with one of {', '.join(ggufs)}")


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
        raise ModelError(
            f"{name} is not on this machine and could not be downloaded ({reason}); "
            "check the network and the free disk space, then try again"
        ) from None
