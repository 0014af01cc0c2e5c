"""Downloads of large files that carry on where they stopped.

The hub's client throws a partial file away when it gives up or is interrupted. So large files are
downloaded here, into the cache's blobs. The client then finds them there and only links them.
"""

import errno
import hashlib
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
)

from forerun._errors import ModelError
from forerun._formats.atomic import lack_of_space
from forerun._formats.hub_cache import PARTIAL, Repository
from forerun._progress import progress_bar
from forerun._system import patiently


def fetch_blob(repository: Repository, file: str, *, progress: bool) -> None:
    """Skips a file that has no SHA-256 or is too large for plain HTTP: the client fetches those."""
    url = huggingface_hub.hf_hub_url(repository.name, file, revision=repository.revision)
    about = huggingface_hub.get_hf_file_metadata(url)
    digest, size = about.etag or "", about.size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    blob = repository.folder / "blobs" / digest
    link = repository.folder / "snapshots" / str(about.commit_hash) / file
    if blob.exists() or link.exists():
        return
    lock = repository.folder.parent / ".locks" / repository.folder.name / f"{digest}.lock"
    for folder in (blob.parent, lock.parent, repository.folder / "snapshots"):
        folder.mkdir(parents=True, exist_ok=True)
    partial = blob.with_suffix(PARTIAL)
    with WeakFileLock(lock):  # the client's own lock for this blob
        while not (blob.exists() or link.exists()):
            resumed = partial.exists()
            with progress_bar(Path(file).name, size, shown=progress) as advance:
                _complete(partial, url, size, advance)
            with partial.open("rb") as content:
                intact = hashlib.file_digest(content, "sha256").hexdigest() == digest
            if intact:
                patiently(partial.replace, home_for(blob, link))
                return
            patiently(partial.unlink)
            if not resumed:  # otherwise the fault may lie in the old part: start afresh, once
                raise ModelError(
                    f"{file} of {repository.name} arrived damaged (its SHA-256 is not the one "
                    "that the hub gives); try again"
                )


def home_for(blob: Path, link: Path) -> Path:
    """Where to put a whole file. Without links, the client would copy the blob and keep both."""
    with warnings.catch_warnings(action="ignore"):  # most users of Windows have none
        home = blob if are_symlinks_supported(blob.parents[1]) else link
    home.parent.mkdir(parents=True, exist_ok=True)
    return home


def _complete(partial: Path, url: str, size: int, advance: Callable[[int], object]) -> None:
    with partial.open("ab") as out:
        missing, free = size - out.tell(), shutil.disk_usage(partial.parent).free
        if missing > free:
            raise OSError(
                errno.ENOSPC, f"it takes {missing:,} more bytes, and {free:,} are free on the disk"
            )
        advance(out.tell())
        while (had := out.tell()) < size:
            try:
                _append(out, url, advance)
            except Exception as error:  # the error classes depend on the library's HTTP client
                if out.tell() <= had or lack_of_space(error):
                    raise
            if out.tell() <= had:
                raise OSError("the server stopped sending")


def _append(out: BinaryIO, url: str, advance: Callable[[int], object]) -> None:
    # The client drops the token when a redirect leads to another host.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if out.tell():
        headers["Range"] = f"bytes={out.tell()}-"
    with huggingface_hub.get_session().stream(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        hf_raise_for_status(response)
        if response.status_code != 206 and out.tell():  # the server is sending the whole file
            advance(-out.tell())
            out.seek(0)
            out.truncate()
        for piece in response.iter_bytes():
            out.write(piece)
            advance(len(piece))
