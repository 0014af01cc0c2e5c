"""Writes texts' pages and snapshots to the disk, on a thread of its own."""

import logging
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
_TOO_SLOW = "the disk cannot keep up"

_LOG = logging.getLogger("forerun")


@dataclass(eq=False, slots=True)
class _Text:
    chain: Sequence[bytes]
    loans: dict[Place, Loan]  # those not given back yet, from the text's start
    count: int
    reused: int  # tokens. Those after them were computed, so nobody has read their files
    sound: set[str]  # the files that have been written or verified for its sequence
    written: threading.Event = field(default_factory=threading.Event)


class Writer:
    """It remembers nothing of the folder, so what others delete there is written again."""

    def __init__(self, files: PrefixFiles, loans: Loans, page_tokens: int, quiet: bool) -> None:
        """`quiet`: the user has been told that nothing can be written."""
        self._files, self._loans, self._size = files, loans, page_tokens
        self._worker = Worker("forerun-disk-write")
        self._lock = threading.Lock()  # guards the queue and its count
        self._queue: deque[_Text] = deque()
        self._queued = 0
        self._stuck_at = 0  # when the folder's lock was last waited for in vain
        self._quiet, self._said = quiet, set[str]()

    def add(
        self,
        chain: Sequence[bytes],
        parts: Iterable[tuple[Place, int]],
        reused: int,
        sound: set[str],
    ) -> None:
        """Each part comes with its page or slot in memory. Those on disk are marked as used."""
        if self._queued > _MOST_QUEUED:
            self._say_once(_TOO_SLOW)
            return
        loans = {place: self._loans.lend(place.part, number) for place, number in parts}
        text, used = _Text(chain, loans, len(loans), reused, sound), time.time_ns()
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
        except OSError as error:
            if isinstance(error, TimeoutError):
                self._stuck_at = time.time_ns()
            self._say_once(error.strerror or str(error))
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
            if stored := self._find(text, catalog, name, place):
                files.folder.touch(stored, used)
                self._loans.give_back(text.loans.pop(place))
            else:
                missing.append((name, place))
            names.add(stored or name)
        files.folder.trim(names)

        new = {(place.part, place.number) for _, place in missing}
        for name, place in missing:
            try:
                if not files.write(name, place, self._loans.pieces(text.loans[place]), used, names):
                    return
            except Lost:
                self._say_once(_TOO_SLOW)
            else:
                text.sound.add(name)
                # A page that is only the beginning of this one adds nothing.
                if place.part != STATE and (place.part, place.number - 1) not in new:
                    for other, count in catalog.beginnings(place):
                        if count < len(place.tokens):
                            files.folder.remove(other)
            self._loans.give_back(text.loans.pop(place))

    def _find(self, text: _Text, catalog: Catalog, name: str, place: Place) -> str | None:
        """The file that serves this place already: the one of this name, or a longer page."""
        if not self._files.has(name, place.part):
            if place.part == STATE or len(place.tokens) == self._size:
                return None
            name, count = catalog.page(place)
            if count < len(place.tokens):
                return None
        # A search ends at a missing file. Damage behind that would cost the next request too.
        if place.number * self._size + len(place.tokens) > text.reused and name not in text.sound:
            if not self._files.verify(name, place):
                return None
            text.sound.add(name)
        return name

    def _say_once(self, cause: str) -> None:
        if not self._quiet and cause not in self._said:
            self._said.add(cause)
            _LOG.warning(
                "note: some prompts are not being stored in %s: %s. That only costs time; mend it, "
                "or set FORERUN_CACHE to another place",
                self._files.folder.path,
                cause,
            )
