"""Progress bars on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_FIRST_LOG_SECONDS, _LONGEST_LOG_SECONDS = 1.0, 60.0  # each wait is twice the last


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
def job_progress(
    noun: str, done: int, total: int, choice: bool | None
) -> Iterator[Callable[[int], object]]:
    """For long work, with the time left: a bar on a terminal, and else a line now and then."""
    if choice is False or sys.stderr is None:
        yield lambda amount: None
        return
    from tqdm import tqdm

    if sys.stderr.isatty():
        layout = (
            f"{{l_bar}}{{bar}}| {{n}} of {total} {noun}, {{elapsed}} so far, {{remaining}} left"
        )
        # Answers come in bursts, so only the mean since the start says much.
        with tqdm(
            total=total, initial=done, bar_format=layout, smoothing=0, miniters=1, leave=False
        ) as bar:
            yield bar.update
        return
    began, count, due = time.monotonic(), done, _FIRST_LOG_SECONDS

    def log(amount: int) -> None:
        nonlocal count, due
        count += amount
        if (spent := time.monotonic() - began) >= due and count < total:
            due = spent + min(spent, _LONGEST_LOG_SECONDS)
            times = map(tqdm.format_interval, (spent, spent * (total - count) / (count - done)))
            line = "{} of {} {}, {} so far, {} left".format(count, total, noun, *times)
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)

    yield log
