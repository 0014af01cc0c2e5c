"""Collects what a request asks for with no effect."""

from collections.abc import Container, Mapping

_MOST = 24


class Notes(list[str]):
    """A chat repeats its faults in every message, so each is kept once, and only the first few."""

    def add(self, note: str) -> None:
        if len(self) < _MOST and note not in self:
            self.append(note)

    def add_unknown(
        self,
        given: Mapping[str, object],
        known: Container[str],
        owner: str,
        fate: str = "is ignored",
    ) -> None:
        """For an object that is a plain dict, which `unknown_fields` does not look into."""
        for name, value in given.items():
            if name not in known and value is not None:
                self.add(f"the field {name[:60]!r} of {owner} {fate}")
