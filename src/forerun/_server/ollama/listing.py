"""/api/tags and /api/ps, from what the catalogue has already read."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from forerun._api.model import runtime_of
from forerun._server.catalogue import ModelEntry
from forerun._server.fields import Object
from forerun._server.ollama.lines import timestamp
from forerun._server.residency import Instance

_FOR_EVER = timedelta(days=100 * 365)


def tags(entries: Sequence[ModelEntry]) -> list[Object]:
    def row(entry: ModelEntry, name: str) -> Object:
        size = entry.instance.card.file_bytes if entry.instance.card else 0
        return _summary(entry, name) | {"modified_at": modified_at(entry), "size": size}

    return list(map(row, entries, _names(entries)))


def running(entries: Sequence[ModelEntry]) -> list[Object]:
    """Names that share their weights are one model, under the first of them."""
    rows: dict[Instance, Object] = {}
    for entry, name in zip(entries, _names(entries), strict=True):
        instance = entry.instance
        if (model := instance.model) and instance not in rows:
            left = timedelta(seconds=min(instance.seconds_left, _FOR_EVER.total_seconds()))
            rows[instance] = _summary(entry, name) | {
                "size": instance.memory_bytes,
                "size_vram": 0 if model.info.device == "cpu" else instance.memory_bytes,
                "expires_at": timestamp(datetime.now(UTC) + left),
                "context_length": runtime_of(model).room.tokens,
            }
    return list(rows.values())


def details(entry: ModelEntry) -> Object:
    """They are blank for a model that is still to be downloaded."""
    if not (card := entry.instance.card):
        blank = ("parent_model", "format", "family", "parameter_size", "quantization_level")
        return dict.fromkeys(blank, "") | {"families": []}
    other_format = card.path.suffix[1:] if card.path.suffix in (".onnx", ".pte") else "safetensors"
    return {
        "parent_model": entry.parent or "",
        "format": "gguf" if card.is_gguf else other_format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": _rounded(card.parameters),
        "quantization_level": card.stored_format,
        "context_length": min(card.context, card.cache_tokens),
    }


def modified_at(entry: ModelEntry) -> str:
    card = entry.instance.card
    return timestamp(datetime.fromtimestamp(card.modified if card else 0, UTC))


def _summary(entry: ModelEntry, name: str) -> Object:
    # Clients only compare digests, and hashing the weights would take minutes.
    identity = ascii((entry.name, modified_at(entry), details(entry), entry.system, entry.defaults))
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": details(entry)}


def _names(entries: Sequence[ModelEntry]) -> list[str]:
    """As Ollama's clients look for them: with a tag, and without "ollama:" if that is clear."""
    claims = Counter(
        name for entry in entries for name in {_tagged(entry.name).lower(), *entry.aliases}
    )

    def name(entry: ModelEntry) -> str:
        own = _tagged(entry.name.removeprefix("ollama:"))
        is_clear = own.lower() in entry.aliases and claims[own.lower()] == 1
        return own if is_clear else _tagged(entry.name)

    return list(map(name, entries))


def _tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _rounded(parameters: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if parameters >= size:
            return f"{parameters / size:.1f}{unit}"
    return str(parameters)
