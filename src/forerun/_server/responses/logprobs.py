"""The logprobs of the tokens that make up an answer's text."""

import functools
from collections.abc import Callable

from forerun._api.runtime import Runtime
from forerun._results import Logprob
from forerun._server.fields import Object
from forerun._server.logprobs import finite


class TextLogprobs:
    """A token comes before whatever it completes, so it waits here until that is known."""

    def __init__(self, runtime: Runtime) -> None:
        self._spelling, self._end_tokens = runtime.vocabulary.token_bytes, runtime.end_tokens
        self._waiting: list[Logprob] = []

    def add(self, entry: Logprob | None) -> None:
        if entry and entry.token not in self._end_tokens:
            self._waiting.append(entry)

    def take(self, first_text: str | None = None) -> list[Logprob]:
        """The waiting tokens. Before a message's first text, these may include a thought's mark."""
        taken, self._waiting = self._waiting, []
        if first_text is None:
            return taken
        start, missing = len(taken), len(first_text.encode())
        while start and missing > 0:
            start -= 1
            missing -= len(self._spelling(taken[start].token))
        return taken[start:]

    def rendered(self, entries: list[Logprob], *, with_bytes: bool) -> list[Callable[[], Object]]:
        """See `to_json`. A part's entries have bytes, and an event's do not."""
        return [functools.partial(self._entry, entry, with_bytes) for entry in entries]

    def _entry(self, entry: Logprob, with_bytes: bool) -> Object:
        top = [self._token(*pair, with_bytes) for pair in entry.top]
        return self._token(entry.token, entry.logprob, with_bytes) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float, with_bytes: bool) -> Object:
        spelling = self._spelling(token)
        fields = {"token": spelling.decode(errors="backslashreplace"), "logprob": finite(logprob)}
        return fields | {"bytes": list(spelling)} if with_bytes else fields
