"""What a model's configuration says, before a context is chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun._errors import ModelError
from forerun._models.architecture import Architecture, Rope
from forerun._models.config import Config, choose_context
from forerun._models.families import Family
from forerun._models.rope import Rotation


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    config: Config
    family: Family
    length: int  # as the file states it
    rotation: Rotation | None
    local_rotation: Rotation | None  # for the layers that slide, if theirs differs
    window: int | None
    rotates: Sequence[bool]  # for each layer
    slides: Sequence[bool]  # for each layer
    fields: Mapping[str, Any]  # the rest of Architecture

    @property
    def contexts(self) -> tuple[int, int]:
        """The usual one and the longest."""
        return self.rotation.contexts(self.length) if self.rotation else (self.length, self.length)

    def architecture(self, context: int | None) -> Architecture:
        context = choose_context(context, *self.contexts)
        usual = self.rotation.rope(context) if self.rotation else Rope()
        local = self.local_rotation.rope(context) if self.local_rotation else usual
        if not all(frequency < 1e6 for frequency in usual.frequencies + local.frequencies):
            raise self.config.unsupported("rope scaling factors that are nearly zero")
        window = self.window if self.window and self.window < context else None
        fields = {**self.family.switches, **self.fields}
        if self.family.scales_embedding:
            fields["embedding_scale"] = math.sqrt(fields["hidden_size"])
        a = Architecture(
            family=self.family.name,
            context=context,
            ropes=tuple(
                (local if slides else usual) if rotates else Rope()
                for rotates, slides in zip(self.rotates, self.slides, strict=True)
            ),
            windows=tuple(window if slides else None for slides in self.slides),
            learned_positions=self.length if self.family.learned_positions else 0,
            **fields,
        )
        if a.heads % a.kv_heads:
            raise ModelError(
                f"{self.config.path} has {a.heads} attention heads, which cannot be grouped over "
                f"{a.kv_heads} key-value heads; mend the config"
            )
        return a
