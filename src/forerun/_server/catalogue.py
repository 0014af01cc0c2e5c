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
from forerun._server.fields import Use
from forerun._server.pictures import Pictures
from forerun._server.residency import Instance
from forerun._server.served import ServedModel
from forerun._server.uses import uses_among, wrong_use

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
    parent: str | None = None  # for an adapter's name, the name of its model

    @property
    def capabilities(self) -> list[str] | None:
        """Until it is loaded, only what its headers show. None if those have not been read."""
        instance = self.instance
        if instance.model:
            found = instance.model.info.capabilities
        elif card := instance.card:
            known = (card.writes and "completion", instance.sees and "vision", card.retrieval)
            found = [name for name in known if isinstance(name, str)]
        else:
            return None
        # Only generating can choose an adapter.
        return [name for name in found if not (self.parent and name in ("embedding", "rerank"))]

    @property
    def uses(self) -> list[Use]:
        """Empty if they are not known."""
        return uses_among(self.capabilities or ())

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
        self.entries = list(named)
        self._named, self._discover = named, discover
        self._discovering = asyncio.Lock()
        self._last_listed = -math.inf

    async def listed(self, max_age: float = 0) -> list[ModelEntry]:
        """Every entry, with the default for chats first.

        Its instance has a card, unless the model is still to be downloaded. The disk is left
        alone if it was looked at in the last `max_age` seconds.
        """
        if time.monotonic() - self._last_listed >= max_age:
            await self.refresh()
            if unread := [
                e for e in self.entries if not e.instance.card or e.instance.sees is None
            ]:
                await asyncio.to_thread(read_headers, unread)
            self._last_listed = time.monotonic()
        default = self.entries and self._default("completion")
        return sorted(self.entries, key=lambda entry: entry is not default)

    async def refresh(self) -> None:
        if self._discover:
            async with self._discovering:
                self.entries = [*self._named, *await asyncio.to_thread(self._discover)]

    async def find(
        self, name: str | None, use: Use | None = None, *, exact: bool = False
    ) -> ModelEntry:
        """With one model, any name gets it, unless it has to be `exact`.

        With no name, it is the default for this use, or else for chats.
        """
        if not name and len(self.entries) > 1:
            use = use or "completion"
            if (default := self._default(use)).uses[:1] == [use]:
                return default
            await self.listed()
            return self._default(use)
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

    def require_use(self, entry: ModelEntry, use: Use | None) -> None:
        """Passes while it is not known what the model is for."""
        if use and (own := entry.uses) and use not in own:
            able = [other.name for other in self.entries if other.uses[:1] == [use]]
            raise wrong_use(entry.name, own[0], use, able)

    def _default(self, use: Use) -> ModelEntry:
        """The first that is made for this, or else can do it. An unread model may be for chats."""

        def rank(entry: ModelEntry) -> float:
            uses = entry.uses or ["completion"]
            return uses.index(use) if use in uses else math.inf

        return min(self.entries, key=rank)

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


def read_headers(entries: Sequence[ModelEntry]) -> None:
    for entry in entries:
        with contextlib.suppress(Exception):  # a request for it gets the error
            if not entry.instance.card:
                entry.instance.read_card()
            if entry.instance.sees is None:
                entry.instance.sees = sees(entry.source, entry.options)


def _names(entries: Sequence[ModelEntry]) -> str:
    names = ", ".join(repr(entry.name) for entry in entries[:_NAMES_SHOWN])
    return names + " and more, which /v1/models lists" * (len(entries) > _NAMES_SHOWN)
