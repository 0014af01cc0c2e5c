"""What a tune keeps for the next one: the text, and the head as far as it was fitted.

All of it is disposable, so a damaged file is dropped. Every file is written whole or not at all.
"""

import contextlib
import io
import tokenize
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from forerun._errors import ForerunError, ModelError
from forerun._formats.atomic import explaining_writes, replacing
from forerun._machine import usable_memory
from forerun._models.heads.tuned import tuned_path
from forerun._models.network import Network
from forerun._system import patiently, try_lock
from forerun._tune.corpus import Records, record_type
from forerun._tune.head_file import Head, head_bytes, read_head

_VERSION = 1
_MOST_TEXT_BYTES = 2 << 30
_REMEDY = "set FORERUN_CACHE to another folder"


class Workspace:
    """A file of text is named by the tokens written before it; a fit, by the examples behind it."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.folder, self.head_path, self._network = folder, tuned_path(network), network
        self._type = record_type(network.config.hidden_size)
        # Tokens. The oldest text makes way beyond this, on the disk and so in memory too.
        self.capacity = min(_MOST_TEXT_BYTES, usable_memory() // 8) // self._type.itemsize
        self._texts: dict[int, int] = {}  # each file's length, by its number
        for number in self._numbers("text", "npy"):
            if length := self._checked_length(self._text_path(number)):
                self._texts[number] = length
            else:
                patiently(self._text_path(number).unlink)
        self._make_way()
        self.fit: Head | None = None
        self.fitted = 0  # examples
        for number in self._numbers("fit", "safetensors"):
            with contextlib.suppress(ModelError):
                self.fit, self.fitted = read_head(self._fit_path(number), network), number

    @property
    def written(self) -> int:
        """Tokens, with those that have made way."""
        return max(map(sum, self._texts.items()), default=0)

    @property
    def kept(self) -> int:
        return sum(self._texts.values())

    def add_text(self, records: Records) -> None:
        if len(records):
            number, data = self.written, io.BytesIO()
            np.save(data, records)
            self._write(self._text_path(number), data.getvalue())
            self._texts[number] = len(records)
            self._make_way()

    def text(self) -> Records:
        records, end = np.empty(self.kept, self._type), 0
        for number, length in self._texts.items():
            records[end : end + length] = np.load(self._text_path(number), mmap_mode="r")
            end += length
        return records

    def save_fit(self, head: Head, fitted: int) -> None:
        self._write(self._fit_path(fitted), head_bytes(head, self._network))
        self.fit, self.fitted = head, fitted
        for number in self._numbers("fit", "safetensors"):
            if number != fitted:
                patiently(self._fit_path(number).unlink)

    def publish(self, head: Head) -> None:
        """Puts it where loads look."""
        self._write(self.head_path, head_bytes(head, self._network))

    def _write(self, path: Path, data: bytes) -> None:
        # With one name for all partial files, a killed process leaves at most one behind.
        with explaining_writes(path, _REMEDY), replacing(path, self.folder / "partial") as partial:
            partial.write_bytes(data)

    def _make_way(self) -> None:
        while self.kept > self.capacity and len(self._texts) > 1:
            oldest = min(self._texts)
            with contextlib.suppress(FileNotFoundError):
                patiently(self._text_path(oldest).unlink)
            del self._texts[oldest]

    def _checked_length(self, path: Path) -> int:
        """0 for a damaged file."""
        try:
            records = np.lib.format.open_memmap(path, "r")
        except (ValueError, SyntaxError, tokenize.TokenError):  # NumPy parses the header as Python
            return 0
        if records.dtype != self._type or records.ndim != 1 or not len(records):
            return 0
        ids = np.column_stack([records["token"], records["previous"], records["top"]])
        known = ids.min() >= 0 and ids.max() < self._network.config.vocab_size
        logprobs = records["logprobs"]  # those of absent rivals are minus infinity
        finite = np.isfinite(records["state"]).all() and np.isfinite(logprobs.max(1)).all()
        return len(records) if known and finite and not records["continued"][-1] else 0

    def _numbers(self, kind: str, ending: str) -> list[int]:
        stems = (path.stem.partition("-")[2] for path in self.folder.glob(f"{kind}-*.{ending}"))
        return sorted(int(stem) for stem in stems if stem.isdecimal() and stem == str(int(stem)))

    def _text_path(self, number: int) -> Path:
        return self.folder / f"text-{number}.npy"

    def _fit_path(self, number: int) -> Path:
        return self.folder / f"fit-{number}.safetensors"


@contextlib.contextmanager
def open_workspace(network: Network) -> Iterator[Workspace]:
    """For one process at a time. The lock is released when that ends, however it ends."""
    folder = tuned_path(network).with_suffix(f".work-{_VERSION}")
    with contextlib.ExitStack() as stack:
        with explaining_writes(folder, _REMEDY):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("ab"))
            if not try_lock(lock.fileno()):
                raise ForerunError(
                    "another `forerun tune` is working on this model; wait for it, or stop it"
                )
        yield Workspace(network, folder)
