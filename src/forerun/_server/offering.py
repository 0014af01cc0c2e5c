"""From the sources and presets that the server was given to the entries of its catalogue."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from forerun._api.loading import load
from forerun._api.model import Model, runtime_of
from forerun._api.runtime import CHAT_SETTINGS
from forerun._errors import ForerunError, SettingError
from forerun._formats.handles import Stamp, stamp_at
from forerun._formats.local_models import full_source, local_models, short_names
from forerun._formats.source import local_path, locate_offline, offline
from forerun._server.catalogue import ModelEntry
from forerun._server.exchange import LOG, one_line
from forerun._server.residency import Instance
from forerun._server.suited_options import SuitedOptions
from forerun._settings.options import DEFAULT_MODEL, resolve_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model to serve. Only a preset has a name of its own."""

    source: str
    options: Mapping[str, Any]
    settings: Mapping[str, Any]
    name: str | None = None
    system: str | None = None
    shared: Set[str] = frozenset()  # those of its options that were given for several models


class Offering:
    def __init__(self, specs: Sequence[ModelSpec], on_loaded: Callable[[str, Model], None]) -> None:
        self._on_loaded = on_loaded
        self._instances: dict[tuple[str, str], Instance] = {}  # by source and options
        self._options: dict[Instance, SuitedOptions] = {}
        self._found: dict[tuple[str, Stamp | None], ModelEntry | None] = {}  # None: it cannot run
        self.may_download: set[Instance] = set()  # only while the server starts
        sources = list(dict.fromkeys(spec.source for spec in specs if not spec.name))
        names = dict(zip(sources, public_names(sources), strict=True))
        entries = [self._entry(spec, spec.name or names[spec.source]) for spec in specs]
        self.named = list({entry.name: entry for entry in entries}.values())
        for entry in tuple(self.named):
            self._add_adapters(entry)

    def fetch(self, entry: ModelEntry) -> None:
        """Downloads a model if need be, and raises if it cannot run."""
        self._options[entry.instance].fetch()
        entry.instance.read_card()

    def discover(self, options: Mapping[str, Any], settings: Mapping[str, Any]) -> list[ModelEntry]:
        """The models on this machine that can run, but for those that were named."""
        names = {entry.name for entry in self.named}
        taken = {_stamp(entry.source) for entry in self.named if entry.aliases}
        found = [(m.source, stamp_at(m.path)) for m in local_models() if m.source not in names]
        found = [(source, stamp) for source, stamp in found if stamp not in taken]
        found.sort(key=lambda each: each[0] != DEFAULT_MODEL)  # the first may be the default
        for source, stamp in found:
            if (source, stamp) not in self._found:
                spec = ModelSpec(
                    source=source, options=options, settings=settings, shared=set(options)
                )
                self._found[source, stamp] = _runnable(self._entry(spec, source))
        return [entry for key in found if (entry := self._found[key])]

    def _add_adapters(self, entry: ModelEntry) -> None:
        """Each named adapter is a model's name too. One that is taken follows its model's."""
        adapters = resolve_options(entry.options).lora
        for adapter in adapters if isinstance(adapters, dict) else ():
            taken = {name for other in self.named for name in (other.name.lower(), *other.aliases)}
            self.named.append(
                dataclasses.replace(
                    entry,
                    name=f"{entry.name}+{adapter}" if adapter.lower() in taken else adapter,
                    defaults={**entry.defaults, "lora": adapter},
                    aliases=frozenset(),
                    parent=entry.name,
                )
            )

    def _entry(self, spec: ModelSpec, name: str) -> ModelEntry:
        key = spec.source, repr(resolve_options(spec.options))
        if key not in self._instances:
            options = SuitedOptions(name, spec.source, spec.options, spec.shared)
            self._instances[key] = Instance(
                name, lambda: self._load(name, spec, self._instances[key]), options.read_card
            )
            self._options[self._instances[key]] = options
        aliases = short_names(spec.source) | short_names(_full(spec.source))
        return ModelEntry(
            name=name,
            instance=self._instances[key],
            source=spec.source,
            options=self._options[self._instances[key]].values,
            defaults=spec.settings,
            system=spec.system,
            aliases=frozenset(() if spec.name else {name.lower(), *aliases}),
        )

    def _load(self, name: str, spec: ModelSpec, instance: Instance) -> Model:
        options = self._options[instance]
        if options.may_drop and not instance.card:
            instance.read_card()
        if instance in self.may_download:
            model = load(spec.source, **options.values)
        else:
            LOG.info("Loading %s", one_line(name))
            with offline():
                model = load(spec.source, **options.values)
        try:  # defaults that do not suit this model should fail now, not in every request
            for_chats = dict.fromkeys([*CHAT_SETTINGS, "tools", "tool_choice"])
            if "completion" in model.info.capabilities:
                runtime_of(model).generation([[0]], {**spec.settings, **for_chats})
            elif spec.settings:
                unused = ", ".join(spec.settings)
                LOG.warning(
                    "note: %s", one_line(f"{name} writes no text, so has no use for {unused}")
                )
        except SettingError:
            model.close()
            raise
        self._on_loaded(name, model)
        return model


def _full(source: str) -> str:
    try:
        return full_source(source)
    except ForerunError:  # loading it says why
        return source


def _stamp(source: str) -> Stamp | None:
    try:
        return stamp_at(locate_offline(source))
    except ForerunError:  # it is still to be downloaded
        return None


def _runnable(entry: ModelEntry) -> ModelEntry | None:
    try:
        entry.instance.read_card()
    except Exception as error:  # whatever is wrong with one file, the others are served
        LOG.warning("note: %s", one_line(f"{entry.name} is not offered: {error}"))
        return None
    return entry


def public_names(sources: Sequence[str]) -> list[str]:
    """A local model goes by the end of its path, as short as tells it from the others.

    Clients should not see the rest.
    """
    paths = {s: Path(os.path.normpath(p.absolute())).parts for s in sources if (p := local_path(s))}

    def name(source: str) -> str:
        if not (parts := paths.get(source)):
            return source
        length = 1
        while any(
            other != parts and other[-length:] == parts[-length:] for other in paths.values()
        ):
            length += 1
        return "/".join(parts[-length:])

    return list(map(name, sources))
