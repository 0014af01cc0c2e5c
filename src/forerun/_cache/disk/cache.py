"""Brings a waiting prompt's pages from the disk into the prefix index, and sends new ones there."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from forerun._cache.disk.loans import Loans
from forerun._cache.disk.search import InMemory, Text, search
from forerun._cache.disk.worker import Worker
from forerun._cache.disk.writer import Writer
from forerun._cache.hashes import PageHashes
from forerun._cache.layout import NO_PAGE, CacheLayout
from forerun._cache.manager import CacheManager, SequenceCache
from forerun._cache.pool import PageBytes
from forerun._formats.files import shown_bytes
from forerun._formats.prefix_files import STATE, Catalog, Place, PrefixFiles
from forerun._formats.prefix_folder import PrefixFolder, least_budget

_LEAST_GAIN = 8  # tokens; fewer are computed sooner than they are fetched
_MOST_READS = 3  # for one admission: files may be damaged, and pages evicted before their use
_FAR_PAGES = 8  # computing so many takes longer than waiting for them to be written


@dataclass(eq=False, slots=True)
class Fetch:
    """How far a waiting sequence is with the disk."""

    length: int | None = None  # from which it could go on; None until a search has ended
    parting: int = 0
    busy: bool = False  # a thread is working for it
    reads: int = 0
    damaged: set[str] = field(default_factory=set)  # they may be impossible to remove


@dataclass(eq=False, slots=True)
class _Read:
    """It holds every page that the text needs to go on from `length`, until it is collected."""

    fetch: Fetch
    hashes: PageHashes
    text: Text
    known: int
    length: int
    tables: list[list[int]]
    slot: int | None = None
    targets: list[tuple[Place, memoryview]] = field(default_factory=list)
    succeeded: bool = False


class DiskCache:
    """Its methods are for the engine's thread, and none of them touches the disk.

    A waiting sequence is first searched for. When its turn comes, what memory lacks is read into
    free pages, which then enter the prefix index. It claims them from there as usual.
    """

    def __init__(self, cache: CacheManager, memory: PageBytes, budget: int) -> None:
        self._cache, self._memory, self._layout = cache, memory, cache.layout
        self._size = cache.layout.page_tokens
        self._folder = PrefixFolder(budget)
        sizes = _sizes(cache.layout)
        self._files = PrefixFiles(self._folder, memory.cache_identity, self._size, sizes)
        self.notes = self._check(budget)

        def view(part: int, number: int) -> memoryview:
            return memory.state_view(number) if part == STATE else memory.page_view(part, number)

        self._loans = loans = Loans(view)
        cache.pool.recall = loans.recall
        cache.states.recall = lambda slot: loans.recall(STATE, slot)
        self._writer = Writer(self._files, loans, self._size, quiet=bool(self.notes))
        self._sound = weakref.WeakKeyDictionary[SequenceCache, set[str]]()  # for the writer
        # Apart, so that a long read does not keep other prompts from learning that they have none.
        self._searcher, self._reader = Worker("forerun-disk-search"), Worker("forerun-disk-read")
        self._fetches: dict[SequenceCache, Fetch] = {}
        self._read: _Read | None = None  # one at a time, since the next may need the same pages
        self._news = threading.Event()
        self._closed = False

    @property
    def is_reading(self) -> bool:
        return self._read is not None

    def search(self, own: SequenceCache, tokens: Sequence[int], prefix: int) -> int | None:
        """How many of the first `prefix` tokens need not be computed. None: ask again later."""
        fetch = self._fetches.setdefault(own, Fetch())
        if fetch.busy or (self._read and self._read.fetch is fetch):
            return None
        if fetch.length is not None:
            return fetch.length
        known = self._cache.known(own, tokens, prefix)
        if prefix - known < _LEAST_GAIN:
            fetch.length = known
            return known
        text, memory = self._text(own, tokens), self._in_memory(own, tokens, prefix)

        def run() -> None:
            fetch.length = known
            if self._folder.is_private():
                lacked = min(memory.matched // self._size, known // self._size + _FAR_PAGES)
                self._writer.wait_for(text.chain, lacked + 1)
                catalog = Catalog(self._files, fetch.damaged)
                fetch.length, fetch.parting = search(
                    catalog, self._layout, text, memory, known, prefix
                )

        self._start(self._searcher, own, run)
        return None

    def restore(self, own: SequenceCache, tokens: Sequence[int], prefix: int, spare: int) -> bool:
        """Whether the sequence may claim its pages now. If not, it `is_awaited`, or lacks room."""
        if (length := self.search(own, tokens, prefix)) is None:
            return False
        fetch, known = self._fetches[own], self._cache.known(own, tokens, prefix)
        if self._cache.needs_checkpoints and fetch.parting:
            own.checkpoints.add(fetch.parting)  # texts that parted once may part there again
        if length - known < _LEAST_GAIN or fetch.reads == _MOST_READS:
            return True
        if self._read:
            return False
        if not (read := self._hold(own, tokens, known, length, spare)):
            return not spare  # with nobody else running, there will never be more room
        fetch.reads += 1
        self._read = read
        self._start(self._reader, own, lambda: self._fill(read))
        return False

    def is_awaited(self, own: SequenceCache) -> bool:
        """After `restore` has refused it: whether that was for the disk's sake."""
        return self._read is not None or self._fetches[own].busy

    def forget(self, own: SequenceCache) -> None:
        """It waits no longer. A read for it goes on, since the request may well be sent again."""
        self._fetches.pop(own, None)

    def collect(self) -> None:
        """Between steps: puts the pages of a read that has ended into the prefix index."""
        self._news.clear()
        if not (read := self._read) or read.fetch.busy:
            return
        self._read, cache, (tokens, chain, _) = None, self._cache, read.text
        if read.succeeded:
            path = cache.index.insert(read.hashes, tokens, read.length, read.tables, 0)
            cache.index.touch(path, read.known, read.length - read.known)
        else:
            read.fetch.length = None
        if read.slot is not None and read.succeeded:
            cache.states.publish(read.slot, chain, tokens, read.length, False)
        elif read.slot is not None:
            cache.states.release(read.slot)
        for group, table in enumerate(read.tables):
            for page in table:
                if page != NO_PAGE:
                    cache.pool.release(group, page)

    def wait(self, seconds: float) -> None:
        """For an engine with nothing to run: until a search or a read ends."""
        if self._read or any(fetch.busy for fetch in self._fetches.values()):
            self._news.wait(seconds)

    def save(self, own: SequenceCache, tokens: Sequence[int], length: int, windows: bool) -> None:
        """Has the pages and snapshots of a text's first `length` tokens written, as now cached."""
        if length < _LEAST_GAIN:
            return
        text, memory = self._text(own, tokens), self._in_memory(own, tokens, length)
        groups = [n for n, group in enumerate(self._layout.groups) if windows or not group.window]
        parts = [
            (text.page(group, number, memory.matched), pages[group])
            for number, pages in enumerate(memory.pages)
            for group in groups
            if pages[group] != NO_PAGE
        ]
        for snapshot in self._cache.states.along(text.chain, tokens, length):
            if not snapshot.stale:  # such a one is on disk already, and may grow old there
                number = snapshot.position // self._size
                parts.append((text.page(STATE, number, snapshot.position), snapshot.slot))
        parts.sort(key=lambda part: part[0].number)  # a budget may hold only the text's start
        chain, sound = text.chain[: length // self._size + 1], self._sound.setdefault(own, set())
        self._writer.add(chain, parts, own.reused, sound)

    def close(self) -> None:
        """Once the engine's thread has ended. Waits until all is written."""
        self._closed = True
        self._searcher.finish()
        self._reader.finish()
        self._writer.finish()

    def _check(self, budget: int) -> list[str]:
        if budget < (least := least_budget(self._files.sizes.values())):
            return [
                f"disk_cache_bytes holds nothing of this model, which needs {shown_bytes(least)}"
            ]
        try:
            self._folder.prepare()
        except OSError as error:
            return [
                f"the prefix cache cannot be kept at {self._folder.path}: "
                f"{error.strerror or error}; mend that, or set FORERUN_CACHE to another place"
            ]
        return []

    def _text(self, own: SequenceCache, tokens: Sequence[int]) -> Text:
        return Text(tokens, own.hashes.chain(tokens, self._size), self._size)

    def _in_memory(self, own: SequenceCache, tokens: Sequence[int], length: int) -> InMemory:
        path, matched = self._cache.index.match(own.hashes, tokens, length)
        return InMemory([entry.pages[:] for entry in path], matched)

    def _start(self, worker: Worker, own: SequenceCache, work: Callable[[], None]) -> None:
        fetch = self._fetches[own]

        def run() -> None:
            began = time.perf_counter()
            try:
                if not self._closed:
                    work()
            finally:
                own.disk_seconds += time.perf_counter() - began
                fetch.busy = False
                self._news.set()

        fetch.busy = True
        worker.submit(run)

    def _hold(
        self, own: SequenceCache, tokens: Sequence[int], known: int, length: int, spare: int
    ) -> _Read | None:
        """Takes the memory for a read; or nothing, if the sequence could not then be admitted."""
        cache, layout, size = self._cache, self._layout, self._size
        text, memory = self._text(own, tokens), self._in_memory(own, tokens, length)
        count, tables, cached, lacking = layout.pages_for(length), [], [], []
        needs = [spare] * len(layout.groups)
        for number, group in enumerate(layout.groups):
            tables.append([NO_PAGE] * count)
            for index in range(layout.first_page(group, length), count):
                if memory.tokens_in(number, index, size) == min(size, length - index * size):
                    cached.append((number, index, page := memory.pages[index][number]))
                    needs[number] += not cache.pool.holders(number, page)
                    needs[number] += index == length // size  # for a copy
                else:
                    lacking.append((number, index))
                    needs[number] += 1
            needs[number] += 0 if group.window else layout.pages_for(len(tokens)) - count
        if not cache.pool.fits(needs) or (layout.states and not cache.states.has_room):
            return None

        read = _Read(self._fetches[own], own.hashes, text, known, length, tables)
        for number, index, page in cached:
            cache.pool.hold(number, page)
            tables[number][index] = page
        for number, index, page in cached:
            if index == length // size:  # it will be another entry, which needs pages of its own
                tables[number][index] = cache.take(number)
                self._memory.copy_page(number, page, tables[number][index])
                cache.pool.release(number, page)
        for number, index in lacking:
            tables[number][index] = cache.take(number)
            view = self._memory.page_view(number, tables[number][index])
            read.targets.append((text.page(number, index, length), view))
        if layout.states:
            read.slot = cache.states.take()
            view = self._memory.state_view(read.slot)
            read.targets.append((text.page(STATE, length // size, length), view))
        return read

    def _fill(self, read: _Read) -> None:
        """On the reader's thread. It goes on past a damaged file, so that all are removed."""
        catalog, failures = Catalog(self._files, read.fetch.damaged), 0
        for place, memory in read.targets:
            if self._closed or not self._folder.is_private():
                return
            found = catalog.beginnings(place) if place.part == STATE else [catalog.page(place)]
            if not (name := next((name for name, n in found if n == len(place.tokens)), None)):
                failures += 1
            elif not self._files.read(name, place, memory):
                read.fetch.damaged.add(name)
                failures += 1
        read.succeeded = not failures


def _sizes(layout: CacheLayout) -> dict[int, int]:
    sizes = {number: group.page_bytes for number, group in enumerate(layout.groups)}
    return sizes | {STATE: layout.state_bytes} if layout.states else sizes
