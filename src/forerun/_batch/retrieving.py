"""From requests to records, with an embedding model or a reranker.

A text takes very little time, so those of many requests go to the model together.
"""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from forerun import ForerunError
from forerun._api.handle import RequestHandle
from forerun._api.model import runtime_of
from forerun._batch.answering import REQUEST_ERRORS, BaseAnswerer, Record
from forerun._batch.reading import Entry
from forerun._batch.requests import parse
from forerun._batch.text_requests import (
    TextRequest,
    error_json,
    is_openai,
    result_json,
    text_request,
)
from forerun._errors import ModelError, OutOfMemory
from forerun._events import Failure

GROUP_TEXTS, GROUP_CHARACTERS = 256, 1 << 18  # a group ends once it has this many
LABEL = "texts"  # what the runtime's errors call a group


def renamed(error: ForerunError, name: str) -> str:
    """Its message, with a text's place in its group replaced by what the user knows it as."""
    return re.sub(rf"{LABEL}\[\d+\]", lambda _: name, str(error), count=1)


class _Line(NamedTuple):
    entry: Entry
    head: dict[str, Any]
    request: TextRequest


_Running = list[tuple[list[_Line], RequestHandle]]


class TextAnswerer(BaseAnswerer):
    def records(self, entries: Iterable[Entry]) -> Iterator[Record]:
        """In any order. While the model has one group, this thread deals with its neighbours."""
        earlier: _Running = []
        lines, texts, characters = list[_Line](), 0, 0
        for entry in entries:
            head: dict[str, Any] = {"id": None, "line": entry.line}
            try:
                fields = parse(entry, bare=True)
                head["id"] = fields["id"]
                if is_openai(fields):
                    head["custom_id"] = fields.get("custom_id")
                lines.append(_Line(entry, head, text_request(self._recipe, fields)))
                texts += len(lines[-1].request.texts)
            except REQUEST_ERRORS as error:
                yield self._failure(entry, head, error)
            # Lines without texts count too, since their records wait for those before them.
            texts, characters = max(texts, len(lines)), characters + len(entry.text) + 16
            if texts >= GROUP_TEXTS or characters >= GROUP_CHARACTERS:
                running: _Running = []
                yield from self._begin(lines, running)
                yield from self._finish(earlier)
                earlier, lines, texts, characters = running, [], 0, 0
        yield from self._begin(lines, earlier)
        yield from self._finish(earlier)

    def _begin(self, lines: list[_Line], running: _Running) -> Iterator[Record]:
        """Adds a request for each set of arguments, and yields the lines that are refused."""
        alike = collections.defaultdict[str, list[_Line]](list)
        for line in lines:
            alike[repr(line.request.arguments)].append(line)
        for group in alike.values():
            texts = [text for line in group for text in line.request.texts]
            try:
                handle = self._ask(texts, group[0].request.arguments)
            except REQUEST_ERRORS as error:
                if len(group) == 1:
                    yield self._failure(group[0].entry, group[0].head, error)
                    continue
                for line in group:  # only some may be at fault
                    yield from self._begin([line], running)
            else:
                handle.start()
                running.append((group, handle))

    def _finish(self, running: _Running) -> Iterator[Record]:
        for group, handle in running:
            outputs = handle.collect()
            for entry, head, request in group:
                events: list[Any] = [next(outputs)[-1] for _ in request.texts]
                failed = (n for n, event in enumerate(events) if isinstance(event, Failure))
                if (first := next(failed, None)) is None:
                    text = result_json(head, request, events, self._recipe)
                    yield Record(entry.number, text, None)
                else:
                    yield self._failure(entry, head, events[first].error, request.name(first))

    def _ask(self, texts: list[Any], arguments: dict[str, Any]) -> RequestHandle:
        runtime = runtime_of(self.model)
        if self._recipe.use == "embedding":
            return runtime.embedding(texts, label=LABEL, return_errors=True, **arguments)
        return runtime.reranking(documents=texts, label=LABEL, return_errors=True, **arguments)

    def _failure(
        self, entry: Entry, head: dict[str, Any], error: ForerunError, name: str = "the text"
    ) -> Record:
        if isinstance(error, OutOfMemory):  # it fails a whole pass, so this one may be innocent
            raise error
        if isinstance(error, ModelError):
            self._try_out()
        message = renamed(error, name)
        return Record(entry.number, error_json(head, message), f"line {entry.line}: {message}")

    def _try_out(self) -> None:
        """Raises if the flags or the model are at fault, so that no request gets the blame."""
        flags: dict[str, Any] = self._recipe.settings | {"truncate": True}
        if self._recipe.use == "embedding":
            self.model.embed([""], **flags)
        else:
            self.model.rerank(flags.get("query", "Hi"), [""], truncate=True)
