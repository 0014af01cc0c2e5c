"""`forerun remove`"""

import argparse
import sys
from pathlib import Path

from forerun import ForerunError, ModelError, SettingError
from forerun._cli.manage.holdings import gguf_links, own_files, size_of
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import printable, say
from forerun._formats.files import shown_bytes
from forerun._formats.gguf_names import gguf_heads, gguf_models
from forerun._formats.hub_cache import Repository
from forerun._formats.packed import packed_files, packed_sources
from forerun._formats.source import hub_name, local_model, local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, required=True)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def run(arguments: argparse.Namespace) -> None:
    source = source_from(arguments)
    if path := local_path(source):
        # Here a folder means every model in it, though loading would ask the user to pick one.
        model = path if path.is_dir() else local_model(source) or path
        _remove_packed(source, own_files(model), arguments.yes)
    elif gone := [
        file for file in packed_sources().values() if Path(source) in (file, file.parent)
    ]:
        _remove_packed(source, gone, arguments.yes)
    else:
        _remove_download(source, arguments.yes)


def _remove_packed(source: str, files: list[Path], agreed: bool) -> None:
    packed = packed_files(files)
    if not packed:
        raise ModelError(
            f"{source} is a path of your own, which Forerun never deletes, and it has no packed "
            "weights; to remove a download, give the name that `forerun list` shows"
        )
    what = f"the packed weights of {source} ({shown_bytes(size_of(packed))})"
    _confirm(f"Delete {what}? Its own files stay.", agreed)
    for file in packed:
        file.unlink(missing_ok=True)
    say(f"Deleted {what}. Its own files are untouched.")


def _remove_download(source: str, agreed: bool) -> None:
    name, selector = hub_name(source)
    repository = Repository(name)
    models = gguf_models(repository.file_names(), selector)
    if not repository.folder.is_dir() or (selector and not models):
        raise ModelError(f"{source} is not on this machine; `forerun list` shows what is")
    if selector and len(models) > 1:
        raise ModelError(
            f"{source} matches {', '.join(models)}; write {name}:FILE with one of them"
        )
    links = gguf_links(repository, models[0]) if selector else None
    if links and gguf_models(names := repository.file_names()) == models:  # the last one
        links += [link for head in gguf_heads(names) for link in gguf_links(repository, head)]
    files = links or [*repository.links(), *repository.blobs()]
    packed = packed_files(files)

    what = f"{name}:{models[0]}" if selector else name
    if len(models) > 1:
        what += f" with its {len(models)} GGUF models"
    what += f" ({shown_bytes(size_of(files))})"
    if packed:
        what += f" and its packed weights ({shown_bytes(size_of(packed))})"
    _confirm(f"Delete {what}? Other programs that use Hugging Face's cache lose it too.", agreed)
    repository.delete(links)
    for file in packed:
        file.unlink(missing_ok=True)
    say(f"Deleted {what}.")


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
