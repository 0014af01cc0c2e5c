"""Progress bars on standard error."""

import contextlib
from collections.abc import Callable, Iterator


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
