"""Progress bars on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator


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
