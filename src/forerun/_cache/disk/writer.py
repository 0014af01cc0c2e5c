"""Writes texts' pages and snapshots to the disk, on a thread of its own."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from forerun._cache.disk.loans import Loan, Loans, Lost
from forerun._cache.disk.worker import Worker
from forerun._formats.prefix_files import STATE, Catalog, Place, PrefixFiles

_MOST_QUEUED = 1 << 17  # pages. Beyond that the disk is too slow, and texts are left out
_PATIENCE = 2.0  # seconds for which a request waits until what it needs has been written


@dataclass(eq=False, slots=True)
class _Text:
    chain: Sequence[bytes]
    loans: dict[Place, Loan]  # those not given back yet, from the text's start
    count: int
    written: threading.Event = field(default_factory=threading.Event)


class Writer:
    """It remembers nothing of the folder, so what others delete there is written again."""

    def __init__(self, files: PrefixFiles, loans: Loans, page_tokens: int) -> None:
        self._files, self._loans, self._size = files, loans, page_tokens
        self._worker = Worker("forerun-disk-write")
        self._lock = threading.Lock()  # guards the queue and its count
        self._queue: deque[_Text] = deque()
        self._queued = 0
        self._stuck_at = 0  # when the folder's lock was last waited for in vain

    def add(self, chain: Sequence[bytes], parts: Iterable[tuple[Place, int]]) -> None:
        """Each part comes with its page or slot in memory. Those on disk are marked as used."""
        if self._queued > _MOST_QUEUED:
            return
        loans = {place: self._loans.lend(place.part, number) for place, number in parts}
        text, used = _Text(chain, loans, len(loans)), time.time_ns()
        with self._lock:
            self._queue.append(text)
            self._queued += text.count
        self._worker.submit(lambda: self._run(text, used))

    def wait_for(self, chain: Sequence[bytes], pages: int) -> None:
        """Until no text in the queue starts with this many of the chain's pages."""
        key = chain[pages : pages + 1]
        with self._lock:
            texts = [text for text in self._queue if key and text.chain[pages : pages + 1] == key]
        if texts:
            texts[-1].written.wait(_PATIENCE)

    def finish(self) -> None:
        self._worker.finish()

    def _run(self, text: _Text, used: int) -> None:
        try:
            if used > self._stuck_at:  # or each text in the queue would wait as long
                self._write(text, used)
        except TimeoutError:
            self._stuck_at = time.time_ns()
        finally:
            for loan in text.loans.values():
                self._loans.give_back(loan)
            with self._lock:
                self._queue.remove(text)
                self._queued -= text.count
            text.written.set()

    def _write(self, text: _Text, used: int) -> None:
        files, catalog = self._files, Catalog(self._files)
        names, missing = set[str](), list[tuple[str, Place]]()
        for place in list(text.loans):
            name = files.name(place)
            is_stored = files.has(name, place.part)
            if not is_stored and place.part != STATE and len(place.tokens) < self._size:
                longer, count = catalog.page(place)
                name, is_stored = (longer, True) if count == len(place.tokens) else (name, False)
            names.add(name)
            if is_stored:
                files.folder.touch(name, used)
                self._loans.give_back(text.loans.pop(place))
            else:
                missing.append((name, place))
        files.folder.trim(names)

        new = {(place.part, place.number) for _, place in missing}
        for name, place in missing:
            with contextlib.suppress(Lost):
                if not files.write(name, place, self._loans.pieces(text.loans[place]), used, names):
                    return
                # A page that is only the beginning of this one adds nothing.
                if place.part != STATE and (place.part, place.number - 1) not in new:
                    for other, count in catalog.beginnings(place):
                        if count < len(place.tokens):
                            files.folder.remove(other)
            self._loans.give_back(text.loans.pop(place))
