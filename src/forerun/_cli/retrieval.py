"""What `embed` and `rerank` share: their flags, a stream of results, and its report."""

import argparse
import collections
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from forerun import ForerunError, Model
from forerun._api.handle import RequestHandle
from forerun._api.model import runtime_of
from forerun._batch.retrieving import GROUP_CHARACTERS, GROUP_TEXTS, LABEL, renamed
from forerun._cli.adapters import names_of
from forerun._cli.flags import Quiet, add_model_flags
from forerun._cli.report import counted, describe, rate, table
from forerun._cli.terminal import say
from forerun._cli.texts import Text
from forerun._errors import SettingError
from forerun._events import Embedded, Failure, Ranked
from forerun._progress import progress_bar, wanted
from forerun._system import is_terminal

Record = dict[str, Any]
Ask = Callable[..., RequestHandle]  # takes texts, `label` and `return_errors`

_HELP = {
    "context": "most tokens in a text, or in a query and a document (default: the model's own)",
    "prefill_chunk": "tokens in a pass (default: 512 for an encoder)",
    "max_batch": "texts in a pass (default: as many as fit, for an encoder)",
}
_UNUSED = ("draft_model", "draft_head", "mmproj", "image_max_tokens")


def add_retrieval_flags(parser: argparse.ArgumentParser, use: str) -> None:
    add = parser.add_argument
    add("--truncate", action="store_true", help="cut what is too long, instead of stopping")
    add("-q", "--quiet", action=Quiet, help="no progress or stats")
    add_model_flags(parser, without=_UNUSED, helps=_HELP, use=use)


def refuse_named_adapters(options: dict[str, Any]) -> None:
    if names_of(options.get("lora")):
        raise SettingError(
            "embedding and reranking cannot choose an adapter; give one, with no name"
        )


class Results:
    """Gives each text with its result and the start of its record, in order, and counts them."""

    def __init__(self, model: Model, ask: Ask, noun: str, arguments: argparse.Namespace) -> None:
        self._model, self._ask, self._noun, self._quiet = model, ask, noun, arguments.quiet
        # On a terminal the records show the progress, and a bar would be drawn among them.
        self._shown = wanted(arguments.progress) and not is_terminal(sys.__stdout__)
        self._count = self._tokens = self._cut = 0
        self._began = time.perf_counter()
        ask([])  # so that a wrong flag is refused even if no text comes

    def of(self, texts: Iterable[Text | None]) -> Iterator[list[tuple[Text, Record, Any]]]:
        """A group at a time. The model works on the next meanwhile, unless that has to be awaited.

        A failure is raised after the results before it.
        """
        running = collections.deque[tuple[list[Text], RequestHandle]]()
        with progress_bar("Done", None, shown=self._shown, unit=f" {self._noun}s") as advance:
            for group, is_last in _groups(texts):
                if isinstance(group, list) and group:
                    handle = self._ask([t.text for t in group], label=LABEL, return_errors=True)
                    handle.start()
                    running.append((group, handle))
                while len(running) > (0 if is_last else 1):
                    for results in self._finished(*running.popleft()):
                        advance(len(results))
                        yield results
                if isinstance(group, ForerunError):
                    raise group

    def report(self) -> None:
        info, seconds = self._model.info, time.perf_counter() - self._began
        if not self._quiet:
            speed = f"{self._count / seconds:.1f} {self._noun}s/s{rate(self._tokens / seconds)}"
            amount = f"{counted(self._count, self._noun)}, {counted(self._tokens, 'token')}"
            load = "load", runtime_of(self._model).load_ms, f"{info.source}: {describe(info)}"
            say(table([load, ("total", 1000 * seconds, f"{amount}; {speed}")], info.notes))
            if self._cut:
                say(f"note: {counted(self._cut, self._noun)} had to be cut")

    def _finished(
        self, group: list[Text], handle: RequestHandle
    ) -> Iterator[list[tuple[Text, Record, Any]]]:
        results = list[tuple[Text, Record, Any]]()
        for text, (event,) in zip(group, handle.collect(), strict=True):
            if isinstance(event, Failure):
                yield results
                message = renamed(event.error, text.name(self._noun, self._count))
                raise ForerunError(message.replace("set truncate", "add --truncate"))
            assert isinstance(event, Embedded | Ranked)
            record: Record = {"index": self._count, "file": text.file, "line": text.line}
            record |= {"tokens": event.tokens, "truncated": event.truncated}
            results.append((text, {k: v for k, v in record.items() if v is not None}, event))
            self._count += 1
            self._tokens += event.tokens
            self._cut += event.truncated
        yield results


def _groups(texts: Iterable[Text | None]) -> Iterator[tuple[list[Text] | ForerunError, bool]]:
    """Each with whether it is the last for now. A failure to read takes a group's place."""
    group, characters = list[Text](), 0
    try:
        for text in itertools.chain(texts, [None]):
            if text:
                group.append(text)
                characters += len(text.text)
            if not text or len(group) == GROUP_TEXTS or characters >= GROUP_CHARACTERS:
                yield group, not text
                group, characters = [], 0
    except ForerunError as error:
        yield group, True
        yield error, True
