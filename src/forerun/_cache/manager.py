"""Gives each sequence its pages in every group, and keeps finished ones for later requests."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

from forerun._cache.hashes import PageHashes
from forerun._cache.layout import NO_PAGE, SLACK, CacheLayout
from forerun._cache.pool import PageMemory, PagePool
from forerun._cache.prefix_index import CachedPage, PrefixIndex
from forerun._cache.recurrence import NO_STATE, Recurrence, SequenceState, edit_points
from forerun._cache.states import StateCache

_LEAST_MARGIN = 64  # tokens before a prompt's end at which an edit can still reuse the rest


class SequenceCache:
    """One sequence's share of the cache. Only a manager changes its tables.

    A checkpoint is a position from which a later request is likely to go on. Sliding-window groups
    keep the pages that such a request would need, and a recurrent state leaves a snapshot there.
    """

    def __init__(self, salt: bytes, turn_starts: Iterable[int] = ()) -> None:
        self.hashes = PageHashes(salt)
        self.tables: list[list[int]] = []  # each group's pages in order; empty until it is claimed
        self.checkpoints = set(turn_starts)
        self.inherited: set[int] = set()  # the checkpoints of the request that this one continues
        self.turn_starts = sorted(self.checkpoints)
        self.last_turn = 0  # where its last message starts
        self.reused = 0  # tokens that its claim found in the cache
        self.prompt_end = 0  # the last position that a retry could go on from
        self.position = 0  # no row before this will be run again
        self.swept = 0  # the position up to which pages behind the windows have been released
        self.state = SequenceState()
        self.disk_seconds = 0.0  # for which it has waited for searches and reads

    def lose_state(self) -> None:
        """After a step that was given up. The sequence has to start again from a snapshot."""
        self.state.lost = self.state.slot != NO_STATE


class CacheManager:
    """A sequence only ever appends to its pages.

    Full pages are shared between sequences. A partly filled page is copied for whoever continues
    it, so that its first holder can go on writing to it.
    """

    def __init__(self, layout: CacheLayout, memory: PageMemory) -> None:
        self.layout, self._memory, self._size = layout, memory, layout.page_tokens
        self.pool = PagePool(layout, memory)
        self.states = StateCache(layout, memory)
        self._recurrence = Recurrence(self.states) if layout.states else None
        self.index = PrefixIndex(self.pool, layout.page_tokens, self.states.drop_after)
        self._sliding = [(n, group) for n, group in enumerate(layout.groups) if group.window]
        windows = [group.window for group in layout.groups if group.window]
        # With the margin, a long prompt keeps just under two windows.
        self._margin = max(_LEAST_MARGIN, min(windows, default=0) * 7 // 8)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether a text can be resumed only at some positions, rather than at any."""
        return bool(self._sliding or self._recurrence)

    @property
    def resident_bytes(self) -> int:
        return self.pool.resident_bytes + self.states.resident_bytes

    def known(self, own: SequenceCache, tokens: Sequence[int], prefix: int) -> int:
        """How many of the first `prefix` tokens need not be computed."""
        return self._resumable(own, tokens, *self.index.match(own.hashes, tokens, prefix))

    def roughly_known(self, own: SequenceCache, tokens: Sequence[int], prefix: int) -> int:
        """A quick `known`, which counts only full pages and ignores windows and states."""
        return self._size * self.index.known_pages(self._chain(own, tokens), prefix // self._size)

    def claim(
        self, own: SequenceCache, tokens: Sequence[int], prefix: int, length: int, spare: int = 0
    ) -> int | None:
        """Gives a sequence of `length` tokens its pages, and returns `known`.

        A sliding-window group gets only one window's pages for now. Returns None, and changes
        nothing, if fewer than `spare` pages would be left for each group.
        """
        if self._recurrence and not self.states.has_room:
            return None
        layout = self.layout
        path, matched = self.index.match(own.hashes, tokens, prefix)
        known = self._resumable(own, tokens, path, matched)
        full, tables, ends, needs = known // self._size, [], [], []
        for number, group in enumerate(layout.groups):
            first = layout.first_page(group, known)
            shared = [entry.pages[number] for entry in path[first:full]]
            tables.append([NO_PAGE] * first + shared)
            ends.append(min(layout.pages_for(length), first + layout.window_pages(group)))
            held = sum(self.pool.holders(number, page) > 0 for page in shared)
            needs.append(ends[-1] - first - held + spare)
        if not self.pool.fits(needs):
            return None

        own.prompt_end = own.prompt_end or prefix  # after preemption, the prefix has output too
        if self.needs_checkpoints:
            own.checkpoints |= {prefix, matched}  # texts that parted once may part there again
        if self._recurrence:  # before any page is evicted, and its snapshots with it
            own.checkpoints |= edit_points(own.turn_starts, own.prompt_end)
            self._recurrence.resume(
                own.state, self._chain(own, tokens), tokens, known, own.checkpoints
            )
        self.index.touch(path[: layout.pages_for(known)], known, 0)
        own.tables, own.position, own.swept, own.reused = tables, known, known, known
        if self._sliding:
            *earlier, last = 0, *own.turn_starts  # the last is usually the generation prompt's
            own.last_turn = max(earlier, default=0) if last > own.prompt_end - self._size else last
            own.inherited |= self._earlier_checkpoints(path, own.prompt_end)
        for number, table in enumerate(tables):
            for page in table:
                if page != NO_PAGE:
                    self.pool.hold(number, page)
        self._hold_checkpoints(own, path, [end - full + spare for end in ends])
        if known % self._size:
            self._continue_page(own, path[full])
        for number, end in enumerate(ends):
            self._fill(own, number, end)
        return known

    def reach(self, own: SequenceCache, length: int, spare: int = 0) -> int:
        """How many tokens its pages could be made to hold, up to the end of `length`'s page.

        That leaves `spare` pages for each group, and keeps the sequence's checkpoints.
        """
        has, wants = min(map(len, own.tables)), self.layout.pages_for(length)
        if wants > has and not self._fits(own, wants, spare):
            counts = range(has + 1, wants)
            wants = has + bisect.bisect(counts, False, key=lambda n: not self._fits(own, n, spare))
        return wants * self._size

    def extend(self, own: SequenceCache, length: int) -> bool:
        """Adds pages until `length` tokens fit, or adds none and returns False.

        If there is no other room, it gives up pages that the sequence kept for its checkpoints.
        """
        pages = self.layout.pages_for(length)
        if pages <= min(map(len, own.tables)):
            return True
        if not self._fits(own, pages):
            for _, index, number in self._kept_behind(own):
                self._release(own, number, index)
                if self._fits(own, pages):
                    break
            else:
                return False
        for number in range(len(own.tables)):
            self._fill(own, number, pages)
        return True

    def advance(self, own: SequenceCache, position: int) -> None:
        """Releases the pages that no row from `position` on will read, except at checkpoints."""
        if not self._sliding:
            return
        own.position = position
        if position > own.prompt_end:
            # The next turn may come without an answer's last few tokens, such as a stop string.
            position -= self._size
        for number, group in self._sliding:
            first, stop = (self.layout.first_page(group, at) for at in (own.swept, position))
            for index in range(first, stop):
                if not self._worth(own, number, index):
                    self._release(own, number, index)
        own.swept = max(own.swept, position)

    def arrive(self, own: SequenceCache, tokens: Sequence[int], computed: int) -> None:
        """Between steps: leaves a snapshot of its recurrent state, if one is due at `computed`."""
        if self._recurrence and not own.state.lost:
            chain, answering = self._chain(own, tokens), computed > own.prompt_end
            self._recurrence.arrive(own.state, chain, tokens, computed, own.checkpoints, answering)

    def next_stop(self, own: SequenceCache) -> int | None:
        """A position that the next step must not pass, since a snapshot is due there."""
        return self._recurrence.next_stop(own.state, own.checkpoints) if self._recurrence else None

    def fork_state(self, own: SequenceCache) -> bool:
        """Whether rows that may not stay can be run: on `state.spare`, if there is a state."""
        return not self._recurrence or self._recurrence.fork(own.state)

    def end_state(self, own: SequenceCache, tokens: Sequence[int], computed: int) -> None:
        """Gives up its recurrent state, which stands at `computed`, to later claims."""
        if self._recurrence:
            chain, answering = self._chain(own, tokens), computed > own.prompt_end
            self._recurrence.end(own.state, chain, tokens, computed, answering)

    def keep(self, own: SequenceCache, tokens: Sequence[int], length: int) -> None:
        """Offers the pages of the first `length` tokens, which it has computed, to later claims."""
        path = self.index.insert(own.hashes, tokens, length, own.tables, 0)
        self.index.touch(path, own.reused, length - own.reused)
        if self._sliding and 0 < (ended := own.prompt_end // self._size) <= len(path):
            path[ended - 1].checkpoints |= own.checkpoints
        self._drop_passed_windows(own, path, 0)

    def keep_chunk(self, own: SequenceCache, tokens: Sequence[int], start: int, stop: int) -> None:
        """`keep` in the middle of a prompt, up to `start` of which is offered already.

        It looks only at the pages that have changed since.
        """
        firsts = (self.layout.first_page(group, start) for _, group in self._sliding)
        first = min(firsts, default=start // self._size)
        first = self.index.known_pages(self._chain(own, tokens), first)
        path = self.index.insert(own.hashes, tokens, stop, own.tables, first)
        self.index.touch(path, 0, len(tokens) - own.reused)
        self._drop_passed_windows(own, path, first)

    def release(self, own: SequenceCache) -> None:
        for number, table in enumerate(own.tables):
            for page in reversed(table):
                if page != NO_PAGE:
                    self.pool.release(number, page)
        own.tables = []

    def take(self, number: int) -> int:
        """Holds a page of this group, evicting others for it. It has to fit."""
        while (page := self.pool.take(number)) is None:
            self.index.evict()
        return page

    def forget(self, salt: bytes) -> None:
        self.index.forget(salt)

    def _drop_passed_windows(self, own: SequenceCache, path: list[CachedPage], first: int) -> None:
        """Along this path, which starts at page `first`, drops what the sequence no longer holds.

        The windows that end where another text branches off stay.
        """
        end = first + len(path)
        for number, group in self._sliding:
            needed_from = end
            for index in reversed(range(first, end)):
                if self.index.branches(entry := path[index - first]) > (index + 1 < end):
                    needed_from = self.layout.first_page(group, (index + 1) * self._size)
                if index < needed_from and own.tables[number][index] == NO_PAGE:
                    self.index.drop_page(entry, number)

    def _chain(self, own: SequenceCache, tokens: Sequence[int]) -> list[bytes]:
        return own.hashes.chain(tokens, self._size)

    def _resumable(
        self, own: SequenceCache, tokens: Sequence[int], path: list[CachedPage], length: int
    ) -> int:
        """The longest length, up to this one, from which every group and the state can go on."""
        while True:
            if self._recurrence:
                snapshot = self.states.latest(self._chain(own, tokens), tokens, length)
                length = snapshot.position if snapshot else 0
            gaps = (
                index
                for number, group in self._sliding
                for index in reversed(
                    range(self.layout.first_page(group, length), self.layout.pages_for(length))
                )
                if path[index].pages[number] == NO_PAGE
            )
            if (gap := next(gaps, None)) is None:
                return length
            length = gap * self._size

    def _earlier_checkpoints(self, path: list[CachedPage], prompt_end: int) -> set[int]:
        """Those of the previous turn on this path, and of earlier tries at this same turn."""
        page = prompt_end // self._size - 1
        previous = (entry.checkpoints for entry in reversed(path[: max(0, page)]))
        tries = path[page].checkpoints if 0 <= page < len(path) else ()
        return {*next(filter(None, previous), ()), *tries}

    def _worth(self, own: SequenceCache, number: int, index: int) -> int:
        """How much it matters to keep a page that the window has passed. Zero: not at all."""
        layout, group = self.layout, self.layout.groups[number]

        def serves(first: int, last: int) -> bool:
            return layout.first_page(group, first) <= index < layout.pages_for(last)

        if any(serves(position - SLACK, position) for position in own.checkpoints):
            return 3
        if any(serves(position - SLACK, position) for position in own.inherited):
            return 2
        # The margin serves an edit near the end of a long last message.
        return int(serves(max(own.last_turn, own.prompt_end - self._margin), own.prompt_end))

    def _passed(self, own: SequenceCache) -> Iterator[tuple[int, int]]:
        """The places in its tables that its windows have passed, as (index, group)."""
        for number, group in self._sliding:
            for index in range(self.layout.first_page(group, own.position)):
                yield index, number

    def _kept_behind(self, own: SequenceCache) -> list[tuple[int, int, int]]:
        """The passed pages that it holds, as (worth, index, group), in the order to give up."""
        held = ((i, number) for i, number in self._passed(own) if own.tables[number][i] != NO_PAGE)
        return sorted((self._worth(own, number, i), i, number) for i, number in held)

    def _hold_checkpoints(
        self, own: SequenceCache, path: list[CachedPage], to_come: list[int]
    ) -> None:
        """Holds the cached pages of its earlier checkpoints, as far as `to_come` leaves room."""
        cached = (
            (i, number) for i, number in self._passed(own) if path[i].pages[number] != NO_PAGE
        )
        ranked = sorted((self._worth(own, number, i), i, number) for i, number in cached)
        for worth, index, number in reversed(ranked):
            if not worth or not self.pool.fits([n + (g == number) for g, n in enumerate(to_come)]):
                return
            own.tables[number][index] = path[index].pages[number]
            self.pool.hold(number, path[index].pages[number])

    def _continue_page(self, own: SequenceCache, entry: CachedPage) -> None:
        """Appends a copy of a cached page to each table; or, without room, the page itself."""
        pool, groups = self.pool, range(len(own.tables))
        sources = list(entry.pages)
        # Those that nobody holds come first, since holding them takes room from the others.
        order = sorted(groups, key=lambda number: pool.holders(number, sources[number]))
        for number in groups:
            pool.hold(number, sources[number])
        for number in order:
            page = sources[number]
            if pool.fits([other == number for other in groups]):
                page = self.take(number)
                self._memory.copy_page(number, sources[number], page)
                pool.release(number, sources[number])
            else:
                self.index.drop(entry)
                pool.recall(number, page)
            own.tables[number].append(page)

    def _fits(self, own: SequenceCache, pages: int, spare: int = 0) -> bool:
        return self.pool.fits([max(0, pages - len(table)) + spare for table in own.tables])

    def _fill(self, own: SequenceCache, number: int, pages: int) -> None:
        table = own.tables[number]
        while len(table) < pages:
            table.append(self.take(number))

    def _release(self, own: SequenceCache, number: int, index: int) -> None:
        if (page := own.tables[number][index]) != NO_PAGE:
            self.pool.release(number, page)
            own.tables[number][index] = NO_PAGE
