"""Lends pages and states to the writer, without keeping the engine from using them again."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_PIECE_BYTES = 1 << 20  # copied at a time, since that holds the GIL
_MOST_RESCUED = 256 << 20


class Lost(Exception):
    """The engine needed the memory before the writer came to it."""


@dataclass(eq=False, slots=True)
class Loan:
    key: tuple[int, int]  # the part, and the page or slot
    data: memoryview | None  # the cache's own memory; after a recall a copy, or None
    borrowers: int = 0


class Loans:
    """A loan holds no page. If the engine recalls one, it is copied, within a bound on all copies.

    A partly filled page may gain tokens while it is read. That does not change the earlier ones.
    """

    def __init__(self, view: Callable[[int, int], memoryview]) -> None:
        self._view = view
        self._lock = threading.Lock()
        self._live: dict[tuple[int, int], Loan] = {}
        self._rescued = 0  # bytes
        self._piece = memoryview(bytearray(_PIECE_BYTES))

    def lend(self, part: int, number: int) -> Loan:
        with self._lock:
            if not (loan := self._live.get(key := (part, number))):
                loan = self._live[key] = Loan(key, self._view(part, number))
            loan.borrowers += 1
            return loan

    def recall(self, part: int, number: int) -> None:
        """Before the engine overwrites a page or a slot."""
        with self._lock:
            if (loan := self._live.pop((part, number), None)) and (data := loan.data):
                loan.data = None
                if self._rescued + len(data) <= _MOST_RESCUED:
                    loan.data = memoryview(bytes(data))
                    self._rescued += len(data)

    def pieces(self, loan: Loan) -> Iterator[memoryview]:
        """Each is good until the next is asked for."""
        start, size = 0, 1
        while start < size:
            with self._lock:
                if not (data := loan.data):
                    raise Lost
                size = len(data)
                piece = self._piece[: min(_PIECE_BYTES, size - start)]
                piece[:] = data[start : start + len(piece)]
            yield piece
            start += len(piece)

    def give_back(self, loan: Loan) -> None:
        with self._lock:
            loan.borrowers -= 1
            if not loan.borrowers:
                if self._live.get(loan.key) is loan:
                    del self._live[loan.key]
                elif loan.data:
                    self._rescued -= len(loan.data)
                loan.data = None
