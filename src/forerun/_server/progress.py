"""The progress of prefill, in the form that llama.cpp gave it and every dialect uses."""

import time

from forerun._api.handle import Update
from forerun._events import PrefillProgress
from forerun._server.fields import Object, ProgressField


class ProgressReports:
    def __init__(self, body: ProgressField) -> None:
        self._wanted = bool(body.return_progress)
        self._starts: dict[int, tuple[int, float]] = {}  # by output: its cached tokens, and when

    def of(self, update: Update) -> Object:
        """The field to add to a frame; empty if there is nothing to report, or nobody asked."""
        events = [event for event in update.events if isinstance(event, PrefillProgress)]
        if not events or not self._wanted:
            return {}
        now, done, total = time.perf_counter(), events[-1].done, events[-1].total
        cached, began = self._starts.setdefault(update.output, (events[0].done, now))
        report = {"total": total, "cache": cached, "processed": done}
        return {"prompt_progress": report | {"time_ms": round(1000 * (now - began))}}
