"""Progress bars on standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

_NOTICEABLE_SECONDS = 0.5
_SECONDS_TO_ESTIMATE = 1.0
_LONGEST_LOG_SECONDS = 60.0  # the wait between log lines doubles until it reaches this


def wanted(choice: bool | None) -> bool:
    """Without a choice, progress shows on a terminal."""
    return bool(sys.stderr and sys.stderr.isatty()) if choice is None else choice


@contextlib.contextmanager
def progress_bar(
    label: str, total: int | None, *, shown: bool, unit: str = "B"
) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each amount done."""
    if not shown:
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False) as bar:
        yield bar.update


@contextlib.contextmanager
def late_bar(label: str, noun: str) -> Iterator[Callable[[int, int], None]]:
    """A bar that appears only if the wait is noticeable, and that leaves no trace.

    Yields a function to call with how much is done, and the total. A thread of its own draws the
    bar, since the caller may be waiting for the next figure when the bar is due.
    """
    figures: tuple[int, int] | None = None
    over = threading.Event()

    def show(done: int, total: int) -> None:
        nonlocal figures
        figures = done, total

    def draw() -> None:
        while not over.wait(_NOTICEABLE_SECONDS) and not figures:
            pass
        if over.is_set() or not figures:
            return
        from tqdm import tqdm

        layout = f"{label} {{percentage:3.0f}}%|{{bar}}| {{n}} of {{total}} {noun}"
        done, total = figures
        with tqdm(initial=done, total=total, bar_format=layout, leave=False) as bar:
            while not over.wait(_NOTICEABLE_SECONDS / 5):
                if (bar.n, bar.total) != figures:
                    bar.n, bar.total = figures
                    bar.refresh()

    drawer = threading.Thread(target=draw, name="progress", daemon=True)
    drawer.start()
    try:
        yield show
    finally:
        over.set()
        drawer.join()


@contextlib.contextmanager
def job_progress(
    noun: str, done: int, total: int, choice: bool | None
) -> Iterator[Callable[[], None]]:
    """Shows progress and the time left: a bar on a terminal, and otherwise an occasional line.

    Yields a function to call for each item done. The rate is measured from the end of the first
    item, since the wait for that item includes start-up and work on other items.
    """
    if choice is False or sys.stderr is None:
        yield lambda: None
        return
    from tqdm import tqdm

    bar = tqdm(
        desc=f"{done} of {total} {noun}",
        total=total,
        initial=done,
        bar_format="{percentage:3.0f}%|{bar}| {desc}",
        miniters=1,
        leave=False,
        disable=not sys.stderr.isatty(),
    )
    count, first, due = done, 0.0, _SECONDS_TO_ESTIMATE

    def advance() -> None:
        nonlocal count, first, due
        count, now = count + 1, time.monotonic()
        if count == done + 1:
            first = now
        line, spent = f"{count} of {total} {noun}", now - first
        if spent >= _SECONDS_TO_ESTIMATE:
            line += f", {tqdm.format_interval(spent * (total - count) / (count - done - 1))} left"
        if not bar.disable:
            bar.set_description_str(line, refresh=False)
            bar.update()
        elif spent >= due and count < total:
            due = spent + min(spent, _LONGEST_LOG_SECONDS)
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)

    with bar:
        yield advance
