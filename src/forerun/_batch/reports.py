"""What workers say of their models. On a mixed cluster they need not all compute alike."""

from typing import NamedTuple

from forerun import Info, _native


class Report(NamedTuple):
    arithmetic: str  # native workers that agree in this give the same bits
    notes: list[str]


def report_of(info: Info) -> Report:
    if info.backend != "native":
        arithmetic = f"{info.backend} on {info.device}"
    elif info.instruction_set == "portable" and not _native.PORTABLE_FUSES:
        arithmetic = "native without AVX2"
    else:
        arithmetic = "native"
    return Report(arithmetic, info.notes)


class Reports:
    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._said: set[str] = set()

    def new_notes(self, report: Report) -> list[str]:
        """Those that no earlier report gave rise to."""
        self._kinds.add(report.arithmetic)
        notes = list(report.notes)
        if len(self._kinds) > 1:
            notes.append(
                f"the workers compute in different ways ({'; '.join(sorted(self._kinds))}), so an "
                "answer depends on which one gives it"
            )
        new = [note for note in notes if note not in self._said]
        self._said.update(new)
        return new
