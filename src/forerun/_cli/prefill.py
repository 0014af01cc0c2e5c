"""Shows that pictures are being encoded, and how far the model has read a prompt."""

import contextlib
import threading
import time
from collections.abc import Iterator

from forerun._api.handle import RequestHandle, Update
from forerun._events import PrefillProgress
from forerun._progress import late_bar

_TICK_SECONDS = 0.5


def updates_after_prefill(
    handle: RequestHandle, *, shown: bool, eager: bool = True, pictures: int = 0
) -> Iterator[Update]:
    """The updates of a started request. A failure is raised.

    If progress is `shown`, this returns only once the prompt has been read and the bar has gone.
    Unless `eager`, the updates come in bulk as outputs end, which disturbs the engine less.
    """
    first: list[Update] = []
    if shown:
        taken: list[Update] = []
        if pictures:  # the engine says nothing until they are all encoded
            with _late_clock(f"Encoding the picture{'s' * (pictures > 1)}"):
                taken = handle.take(eager=True)
        with late_bar("Reading the prompt", "tokens") as show:
            while taken or not (first or handle.exhausted):
                for update in taken or handle.take(eager=True):
                    if isinstance(event := update.events[-1], PrefillProgress):
                        show(event.done, event.total)
                    else:
                        first.append(update)
                taken = []
    return handle.stream(eager=eager, taken=first)


@contextlib.contextmanager
def _late_clock(label: str) -> Iterator[None]:
    """Like `late_bar`, for work that cannot say how far it is."""
    over, began = threading.Event(), time.monotonic()

    def draw() -> None:
        if over.wait(_TICK_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc=label, bar_format="{desc}", leave=False) as line:
            while not over.wait(_TICK_SECONDS):
                line.set_description_str(f"{label}, {time.monotonic() - began:.0f} s")

    drawer = threading.Thread(target=draw, name="progress", daemon=True)
    drawer.start()
    try:
        yield
    finally:
        over.set()
        drawer.join()
