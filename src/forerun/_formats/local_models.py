"""Every model on this machine, whichever program fetched it, and the names that find it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from forerun._errors import ModelError
from forerun._formats import gguf_stores, ollama_store
from forerun._formats.adapter_files import is_peft_folder
from forerun._formats.folder_names import adapter_folders
from forerun._formats.gguf_names import named_models
from forerun._formats.hub_cache import Repository, repositories
from forerun._formats.names import (
    LATEST,
    PROGRAMS,
    HubName,
    Program,
    file_names,
    has_drive,
    names_of,
    names_the_hub,
    parse_hub_name,
    program_of,
    split_tag,
)
from forerun._formats.source import has_owner, local_path

# The hub has these under no owner too, so another owner's model never takes their names.
OWNERLESS = {
    **dict.fromkeys(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community"),
    "distilgpt2": "distilbert",
}


class LocalModel(NamedTuple):
    source: str  # unambiguous, and with no path in it
    path: Path  # its folder or file; for ollama, its manifest
    origin: Literal["hub", "ollama", "lmstudio", "llama.cpp"]


def local_models() -> list[LocalModel]:
    """Those that are whole. No header is read, so some may be of a family that cannot run."""
    found = [*_hub_models(), *_hub_adapters()]
    for program in PROGRAMS:
        for source, path in stored_models(program).items():
            with contextlib.suppress(ModelError):
                ollama_store.weights_at(path)
                found.append(LocalModel(source, path, program))
    return found


def stored_models(program: Program) -> dict[str, Path]:
    """By source. Ollama's may lack their weights."""
    if program == "ollama":
        return ollama_store.manifests()
    if program == "lmstudio":
        return gguf_stores.lmstudio_models()
    return gguf_stores.llama_cpp_models()


def short_names(source: str) -> set[str]:
    """What a user or a client may call this source, in lower case. A path goes by its last part."""
    path = local_path(source)
    names = file_names(Path(os.path.normpath(path.absolute())).name) if path else names_of(source)
    return names.exact | names.loose


def full_source(source: str) -> str:
    """The source that a short name stands for. Any other comes back as it is.

    Raises if the name fits several models.
    """
    if local_path(source) or program_of(source) or has_drive(source):
        return source
    parsed = parse_hub_name(source)
    if parsed and names_the_hub(source):
        pulled = not parsed.revision and ollama_store.find_manifest(source)
        return f"ollama:{source}" if pulled and not _is_cached(parsed) else source
    if has_owner(source):
        return source
    if parsed and _has_files(Repository(parsed.name)):
        return source
    if parsed and (owner := OWNERLESS.get(parsed.name.lower())):
        owned = parsed._replace(name=f"{owner}/{parsed.name.lower()}")
        return str(owned) if _is_cached(owned) else source
    if parsed and parsed.revision:  # which need not be here yet
        held = {each.name for each in repositories() if _is_called(each.name, parsed.name)}
        return _only(source, [str(parsed._replace(name=name)) for name in sorted(held)]) or source
    sources = [model.source for model in _hub_models()]
    sources += [each for program in PROGRAMS for each in stored_models(program)]
    matches = matching_sources(source, sources)
    # An adapter is often called as its base is, and never takes that name from it.
    matches = matches or matching_sources(source, [each.source for each in _hub_adapters()])
    return _only(source, matches) or source


def locate_stored(source: str, program: Program) -> Path:
    """For a source that begins with the name of another program."""
    name = source.partition(":")[2]
    if program == "ollama" and (path := ollama_store.find_manifest(name)):
        return path
    models = stored_models(program)
    if source in models:
        return models[source]
    # As in ollama, a name with no tag means the tag "latest", and no other.
    if program != "ollama" and (match := _only(source, matching_sources(name, list(models)))):
        return models[match]
    if program == "ollama":
        places, remedy = ollama_store.stores(), f"run `ollama pull {name}`, or set OLLAMA_MODELS"
    elif program == "lmstudio":
        places = gguf_stores.lmstudio_folders()
        remedy = f"download it there, or set {gguf_stores.LMSTUDIO_VARIABLE}"
    else:
        places, remedy = [gguf_stores.llama_cpp_folder()], "download it there, or set LLAMA_CACHE"
    if program == "ollama" and (closed := next(ollama_store.unreadable_stores(), None)):
        remedy = f"you may not read {closed}, so ask for that right, or join the group that has it"
    raise ModelError(
        f"{PROGRAMS[program]} has no model {name} in {' or '.join(map(str, places))}"
        f"{_suggestion(name, list(models))}; {remedy}"
    )


def unknown_name(source: str, hub: str = "") -> str:
    """The error for a name with no owner. `hub` says why the hub gave nothing either."""
    suggestion = _suggestion(source, [model.source for model in local_models()])
    closed = "".join(f"; you may not read ollama's {at}" for at in ollama_store.unreadable_stores())
    return (
        f"{source} is not a local path or the name of a model on this machine{suggestion}"
        f"{hub}{closed}; `forerun list` shows what is here, and a download is named owner/model"
    )


def _hub_models() -> Iterator[LocalModel]:
    found = _downloads(lambda names: (None, *named_models(names)))
    return (model for model in found if not is_peft_folder(model.path))


def _hub_adapters() -> Iterator[LocalModel]:
    """PEFT's. Only its header tells a GGUF adapter from a model."""
    found = _downloads(lambda names: [folder or None for folder in adapter_folders(names)])
    return (model for model in found if is_peft_folder(model.path))


def _downloads(selectors: Callable[[set[str]], Iterable[str | None]]) -> Iterator[LocalModel]:
    for whole in repositories():
        with contextlib.suppress(OSError):  # another user's files
            for repository in whole.revisions():
                for selector in selectors(repository.file_names()):
                    with contextlib.suppress(ModelError):  # a damaged index
                        path = repository.find(selector, weights=True)
                        if path and (selector or path.is_dir()):
                            yield LocalModel(
                                _offline_source(repository, selector, path), path, "hub"
                            )


def _offline_source(repository: Repository, selector: str | None, path: Path) -> str:
    """If its branch has moved on, only its commit finds it without asking the hub."""
    commit, newest = path.relative_to(repository.folder / "snapshots").parts[0], repository.newest()
    is_newest = newest and newest.name == commit
    return str(HubName(repository.name, selector, repository.revision if is_newest else commit))


def _is_cached(name: HubName) -> bool:
    with contextlib.suppress(OSError, ModelError):
        return bool(Repository(name.name, name.revision).find(name.selector, weights=True))
    return False


def _has_files(repository: Repository) -> bool:
    with contextlib.suppress(OSError):
        return bool(repository.file_names())
    return False


def _is_called(repository: str, name: str) -> bool:
    return repository.rpartition("/")[2].lower() == name.lower()


def matching_sources(name: str, sources: list[str]) -> list[str]:
    """Those that a short name fits best."""
    names = {source: names_of(source) for source in sources}
    found = [source for source in sources if name.lower() in names[source].exact]
    found = found or [source for source in sources if name.lower() in names[source].loose]
    return [source for source in found if not _defaults(source).intersection(found)]


def _defaults(source: str) -> set[str]:
    """The sources that come before this one for any name that they share with it."""
    plain = {source.replace("-UD-", "-")}
    if program_of(source) == "ollama":
        plain.add(f"{split_tag(source)[0]}:{LATEST}")
    elif not program_of(source) and (parsed := parse_hub_name(source)):
        plain |= {parsed.name, str(parsed._replace(revision=None))}
    return plain - {source}


def _only(name: str, matches: list[str]) -> str | None:
    if len(matches) > 1:
        raise ModelError(
            f"{name} matches several models on this machine; name one of {', '.join(matches)}"
        )
    return matches[0] if matches else None


def _suggestion(name: str, sources: list[str]) -> str:
    import difflib

    stem = name.lower().rpartition("/")[2].partition(":")[0]

    def is_near(source: str) -> bool:
        names = [each for each in set.union(*names_of(source)) if "/" not in each]
        begins = len(stem) > 2 and any(each.startswith(stem) for each in names)
        return begins or bool(difflib.get_close_matches(stem, names, cutoff=0.85))

    near = list(filter(is_near, sources))[:5]
    return f" (did you mean {' or '.join(near)}?)" if near else ""
