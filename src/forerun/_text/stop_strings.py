"""Finds stop strings in text as it comes, and releases only text that is final."""

from collections.abc import Callable, Sequence


class StopStrings:
    """Holds back anything that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, *, last: bool = False) -> str:
        """The text that this releases. After a stop string or `last`, nothing is held."""
        text = self._held + text
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, self.found = min(found)  # of two that start together, the shorter
            self._held = ""
            return text[:at]
        safe = len(text) if last else min(self._starts(text), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def _starts(self, text: str) -> list[int]:
        """For each stop string, the earliest place from which the text could still become it."""
        starts = []
        for stop in self._stops:
            at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1)
            if at >= 0:
                starts.append(at)
        return starts


NewStops = Callable[[Sequence[str]], StopStrings]  # for each output, from the setting `stop`
