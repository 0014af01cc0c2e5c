"""The time that a tune has left, and its progress on standard error."""

import contextlib
import sys
import time

from tqdm import tqdm

_LONGEST_LOG_SECONDS = 60.0


class Countdown:
    """Shows a bar on a terminal, and otherwise an occasional line."""

    def __init__(self, deadline: float, *, shown: bool) -> None:
        """`deadline` is a reading of time.monotonic()."""
        self._deadline, self._shown = deadline, shown
        self._total, self._phase, self._due = max(self.left, 1.0), "", 0.0
        self._bar = tqdm(
            total=self._total,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            miniters=0,
            leave=False,
            disable=not (shown and sys.stderr.isatty()),
        )

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def show(self, phase: str, detail: str) -> None:
        left = max(0.0, self.left)
        line, spent = f"{phase}: {detail}, {tqdm.format_interval(left)} left", self._total - left
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(spent - self._bar.n)
        elif self._shown and (phase != self._phase or spent >= self._due):
            self._phase, self._due = phase, spent + min(max(spent, 5.0), _LONGEST_LOG_SECONDS)
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
