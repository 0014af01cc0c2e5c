"""A LoRA adapter, fitted to one network."""

from dataclasses import dataclass

from forerun._models.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Adapter:
    name: str | None  # None: it applies to every request
    key: bytes  # stands for its files and its scale in the prefix cache, also on disk
    weights: tuple[Weight, ...]
