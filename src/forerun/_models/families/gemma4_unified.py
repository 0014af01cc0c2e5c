"""The text model of Gemma 4 12B: a Gemma 4 with other defaults. In GGUF it is a Gemma 4."""

from dataclasses import replace

from forerun._models.families import gemma4
from forerun._models.family import Family

FAMILY = Family(
    "gemma4_unified",
    replace(
        gemma4.FAMILY.hf,
        model_types=("gemma4_unified_text", "gemma4_unified"),
        defaults={
            **gemma4.FAMILY.hf.defaults,
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
    ),
    gemma4.FAMILY.gguf,
)
