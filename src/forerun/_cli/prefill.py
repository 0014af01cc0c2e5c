"""Shows how far the model has read a prompt."""

from collections.abc import Iterator

from forerun._api.handle import RequestHandle, Update
from forerun._events import PrefillProgress
from forerun._progress import late_bar


def updates_after_prefill(
    handle: RequestHandle, *, shown: bool, eager: bool = True
) -> Iterator[Update]:
    """The updates of a started request. A failure is raised.

    If progress is `shown`, this returns only once the prompt has been read and the bar has gone.
    Unless `eager`, the updates come in bulk as outputs end, which disturbs the engine less.
    """
    first: list[Update] = []
    if shown:
        with late_bar("Reading the prompt", "tokens") as show:
            while not first and not handle.exhausted:
                for update in handle.take(eager=True):
                    if isinstance(event := update.events[-1], PrefillProgress):
                        show(event.done, event.total)
                    else:
                        first.append(update)
    return handle.stream(eager=eager, taken=first)
