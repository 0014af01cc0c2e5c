"""A request for no tokens, which only reads its prompt into the cache.

A prompt is read only on the way to a token, so one is made and not shown.
"""

import dataclasses

from forerun._events import End, Event, PrefillProgress


def without_answer(events: list[Event]) -> list[Event]:
    """The events of such a request, as if it had made no token."""
    kept: list[Event] = [event for event in events if isinstance(event, PrefillProgress)]
    if isinstance(end := events[-1], End):
        stats = dataclasses.replace(end.stats, generated_tokens=0, reasoning_tokens=0)
        kept.append(End("max_tokens", None, end.seed, stats))
    return kept
