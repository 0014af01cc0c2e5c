"""The names that clients may ask for, and the model behind each. Used only from the event loop."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from forerun._api.model import Model, runtime_of
from forerun._formats.local_models import matching_sources
from forerun._server.errors import ApiError
from forerun._server.facts import sees
from forerun._server.pictures import Pictures
from forerun._server.residency import Instance
from forerun._server.served import ServedModel

_NAMES_SHOWN = 20


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelEntry:
    """Presets that differ only in their system text and settings share an instance."""

    name: str
    instance: Instance
    source: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # settings
    system: str | None = None
    aliases: Set[str] = frozenset()  # in lower case

    @property
    def capabilities(self) -> list[str] | None:
        """Until it is loaded, only what its headers show. None if those have not been read."""
        instance = self.instance
        if instance.model:
            return instance.model.info.capabilities
        if not (card := instance.card):
            return None
        found = (card.writes and "completion", instance.sees and "vision", card.retrieval)
        return [name for name in found if isinstance(name, str)]

    def served(self, model: Model) -> ServedModel:
        runtime = runtime_of(model)
        return ServedModel(
            name=self.name,
            runtime=runtime,
            tokenizer=model.tokenizer,
            defaults=self.defaults,
            pictures=Pictures(self.name, sees="vision" in runtime.info.capabilities),
            system=runtime.vocabulary.default_system if self.system is None else self.system,
        )


class Catalogue:
    def __init__(
        self, named: Sequence[ModelEntry], discover: Callable[[], list[ModelEntry]] | None = None
    ) -> None:
        """`discover` gives the other models on this machine that can run. It may be slow."""
        self.entries = list(named)  # the first is the default
        self._named, self._discover = named, discover
        self._discovering = asyncio.Lock()
        self._last_listed = -math.inf

    async def listed(self, max_age: float = 0) -> list[ModelEntry]:
        """Every entry. Its instance has a card, unless the model is still to be downloaded.

        The disk is left alone if it was looked at in the last `max_age` seconds.
        """
        if time.monotonic() - self._last_listed < max_age:
            return self.entries
        await self.refresh()
        if unread := [e for e in self.entries if not e.instance.card or e.instance.sees is None]:
            await asyncio.to_thread(_read_headers, unread)
        self._last_listed = time.monotonic()
        return self.entries

    async def refresh(self) -> None:
        if self._discover:
            async with self._discovering:
                self.entries = [*self._named, *await asyncio.to_thread(self._discover)]

    async def find(self, name: str | None, *, exact: bool = False) -> ModelEntry:
        """With one model, any name gets it, unless it has to be `exact`."""
        if not (found := self._matches(name)):
            await self.refresh()
            found = self._matches(name)
        if len(found) == 1:
            return found[0]
        if len(self.entries) == 1 and not exact:
            return self.entries[0]
        shown = repr((name or "")[:100])
        if found:
            message = f"{shown} may mean {_names(found)}; give one of these"
            raise ApiError(message, "model", code="model_ambiguous")
        have = f"the server has {_names(self.entries) or 'none'}"
        message = f"there is no model {shown} here; {have}"
        raise ApiError(message, "model", status=404, code="model_not_found")

    def _matches(self, name: str | None) -> list[ModelEntry]:
        if not name:
            return self.entries[:1]
        lower = name.lower()
        spellings = {lower, lower.removesuffix(":latest")}  # Ollama's clients add that tag
        found = (
            [entry for entry in self.entries if entry.name == name]
            or [entry for entry in self.entries if entry.name.lower() in spellings]
            or [entry for entry in self.entries if lower in entry.aliases]
            or [entry for entry in self.entries if spellings & entry.aliases]
        )
        best = matching_sources(name, [entry.source for entry in found]) if len(found) > 1 else []
        return [entry for entry in found if entry.source in best] or found


def _read_headers(entries: Sequence[ModelEntry]) -> None:
    for entry in entries:
        with contextlib.suppress(Exception):  # a request for it gets the error
            if not entry.instance.card:
                entry.instance.read_card()
            if entry.instance.sees is None:
                entry.instance.sees = sees(entry.source, entry.options)


def _names(entries: Sequence[ModelEntry]) -> str:
    names = ", ".join(repr(entry.name) for entry in entries[:_NAMES_SHOWN])
    return names + " and more, which /v1/models lists" * (len(entries) > _NAMES_SHOWN)
