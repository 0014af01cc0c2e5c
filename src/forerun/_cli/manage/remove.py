"""`forerun remove`"""

import argparse
import functools
import re
import sys
from pathlib import Path

from forerun import ForerunError, ModelError, SettingError
from forerun._cli.config import config_file, read_config
from forerun._cli.manage.holdings import (
    folder_links,
    gguf_links,
    holdings,
    model_of,
    own_files,
    size_of,
)
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import printable, say
from forerun._formats.files import shown_bytes
from forerun._formats.folder_names import adapter_folders
from forerun._formats.gguf_names import gguf_heads, gguf_models
from forerun._formats.hub_cache import Repository
from forerun._formats.local_models import OWNERLESS, full_source, locate_stored, unknown_name
from forerun._formats.mmproj_names import gguf_mmprojs
from forerun._formats.names import PROGRAMS, Program, hub_name, names_of, parse_hub_name, program_of
from forerun._formats.packed import packed_files, packed_sources
from forerun._formats.source import has_owner, local_model, local_path
from forerun._system import is_in_use, patiently, shell_word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, required=True)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    parser.set_defaults(reads_config=True)  # a preset never stands for its model here


def run(arguments: argparse.Namespace) -> None:
    source = source_from(arguments)
    _refuse_preset(source)
    if path := local_path(source):
        # Here a folder means every model in it, though loading would ask the user to pick one.
        model = path if path.is_dir() else local_model(source) or path
        _remove_packed(source, own_files(model), arguments.yes)
    elif gone := [
        file
        for file in packed_sources().values()
        if Path(source) in (file, file.parent, model_of(file))
    ]:
        _remove_packed(source, gone, arguments.yes)
    elif program := program_of(source := _meant(source)):
        _remove_packed_of(program, source, arguments.yes)
    else:
        _remove_download(source, arguments.yes)


def _refuse_preset(name: str) -> None:
    """Whoever removes a preset does not expect to lose a model, which others may share."""
    if has_owner(name) or program_of(name):  # as `list` shows a model, whatever else is so called
        return
    if (preset := read_config().presets.get(name)) and preset.source != name:
        raise ModelError(
            f"{name} is a preset; delete its table from {config_file()}, or delete its model with "
            f"`forerun remove {shell_word(preset.source)}`"
        )


def _meant(name: str) -> str:
    """Stricter than for a load: a short name that fits two downloads deletes neither.

    An incomplete download counts too, and so does a looser name.
    """
    source = full_source(name)
    parsed = parse_hub_name(name)
    if has_owner(name) or program_of(name) or not parsed:
        return source
    if Repository(parsed.name).folder.is_dir() or parsed.name.lower() in OWNERLESS:
        return source
    downloads = [model.source for model in holdings() if model.origin == "hub"]
    fits = [each for each in downloads if name.lower() in set.union(*names_of(each))]
    if source != name and source not in fits:
        fits.append(source)
    if len({re.split("[@:]", each)[0] for each in fits}) > 1:
        raise ModelError(
            f"{name} matches several models on this machine; name one of {', '.join(fits)}"
        )
    return fits[0] if source == name and len(fits) == 1 else source


def _remove_packed_of(program: Program, source: str, agreed: bool) -> None:
    files, owner = own_files(locate_stored(source, program)), PROGRAMS[program]
    if program == "ollama":
        remedy = f"run `ollama rm {source.partition(':')[2]}`"
    else:
        remedy = f"use {owner}" if program == "lmstudio" else f"remove {files[0]} yourself"
    refusal = (
        f"{source} belongs to {owner}, whose files Forerun never alters; to delete it, {remedy}"
    )
    if not packed_files(files):
        raise ModelError(refusal)
    say(f"{refusal}.")
    _remove_packed(source, files, agreed)


def _remove_packed(source: str, files: list[Path], agreed: bool) -> None:
    packed = packed_files(files)
    if not packed:
        raise ModelError(
            f"{source} is a path of your own, which Forerun never deletes, and it has no packed "
            "weights; to remove a download, give the name that `forerun list` shows"
        )
    what = f"the packed weights of {source} ({shown_bytes(size_of(packed))})"
    _confirm(f"Delete {what}? Its own files stay.", agreed)
    _delete_packed(source, packed)
    say(f"Deleted {what}. Its own files are untouched.")


def _delete_packed(source: str, packed: list[Path]) -> None:
    for file in sorted(packed, key=lambda file: file.suffix == ".lock"):
        try:
            patiently(functools.partial(file.unlink, missing_ok=True))
        except OSError as error:
            if not is_in_use(error):
                raise
            raise ModelError(
                f"cannot delete {file}; stop the program that has {source} loaded, and try again"
            ) from None


def _remove_download(source: str, agreed: bool) -> None:
    name, selector, revision = hub_name(source)
    repository = Repository(name, revision)
    names, name = repository.file_names(), repository.source()
    is_folder = selector in adapter_folders(names)
    models = [str(selector)] if is_folder else gguf_models(names, selector)
    if not has_owner(name) and not repository.folder.is_dir():
        raise ModelError(unknown_name(source))
    if not (repository.links() if revision else repository.folder.is_dir()) or (
        selector and not models
    ):
        raise ModelError(f"{source} is not on this machine; `forerun list` shows what is")
    if selector and len(models) > 1:
        raise ModelError(
            f"{source} matches {', '.join(models)}; write {name}:FILE with one of them"
        )
    links, mmprojs = None, []
    if is_folder:
        links = folder_links(repository, models[0])
    elif selector:
        mmprojs = _own_mmprojs(names, models[0])
        heads = gguf_heads(names) if gguf_models(names) == models else []  # with the last one
        links = [
            link for file in (*models, *heads, *mmprojs) for link in gguf_links(repository, file)
        ]
    if revision:
        links = links or list(repository.links())
    files = _only_in(links, repository) if links else [*repository.links(), *repository.blobs()]
    packed = packed_files(files)

    what = f"{name}:{models[0]}" if selector else name
    if revision and (others := _other_names(repository)):
        what += f", which is also {' and '.join(others)},"
    if not links and (
        pinned := [each.revision for each in repository.revisions() if each.revision]
    ):
        what += f", also at @{' and @'.join(pinned)},"
    if mmprojs:
        what += f" with {' and '.join(mmprojs)}"
    if len(models) > 1:
        what += f" with its {len(models)} GGUF models"
    what += f" ({shown_bytes(size_of(files))})"
    if packed:
        what += f" and its packed weights ({shown_bytes(size_of(packed))})"
    _confirm(f"Delete {what}? Other programs that use Hugging Face's cache lose it too.", agreed)
    _delete_packed(source, packed)  # first, so that a model that is in use keeps its download
    repository.delete(links)
    say(f"Deleted {what}.")


def _own_mmprojs(names: set[str], model: str) -> list[str]:
    """Those that no other model of the repository could use."""
    if model not in (models := gguf_models(names)):
        return []
    needed = {file for other in models if other != model for file in gguf_mmprojs(names, other)}
    return [file for file in gguf_mmprojs(names, model) if file not in needed]


def _only_in(links: list[Path], repository: Repository) -> list[Path]:
    """Those whose content no other revision has."""
    others = Repository(repository.name).links().keys() - set(links)
    kept = {link.resolve() for link in others}
    return [link for link in links if link.resolve() not in kept]


def _other_names(repository: Repository) -> list[str]:
    """The branches and tags that are at the same commit."""
    snapshot, references = repository.newest(), repository.references()
    names = [name for name in references if snapshot and references[name] == snapshot.name]
    return [name for name in names if name not in (repository.revision, references[name])]


def _confirm(question: str, agreed: bool) -> None:
    if agreed:
        return
    print(printable(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not (answer and sys.stdin.isatty()):
        say("")  # no terminal has echoed the end of the line
    if not answer:
        raise SettingError("no answer came, so nothing was deleted; add --yes to delete unasked")
    if answer.strip().lower() not in (b"y", b"yes"):
        raise ForerunError("nothing was deleted")
