"""Collects what a request asks for with no effect."""

_MOST = 24


class Notes(list[str]):
    """A chat repeats its faults in every message, so each is kept once, and only the first few."""

    def add(self, note: str) -> None:
        if len(self) < _MOST and note not in self:
            self.append(note)
