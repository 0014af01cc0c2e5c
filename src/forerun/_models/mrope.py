"""A multimodal rope: its pairs are shared out among time, a picture's lines and its columns.

In text the three positions agree. So sections that make no sense only cost a model its pictures.
"""

from dataclasses import replace

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.config import Config
from forerun._models.model_config import ModelConfig

Sections = list[int]  # how many pairs each of the three axes has


def with_hf_sections(
    model: ModelConfig, config: Config, usual: Sections, *, interleaved: bool = True
) -> ModelConfig:
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    parameters = old if old.values else new
    sections = parameters.get("mrope_section", usual)
    return _with_sections(model, sections, bool(parameters.get("mrope_interleaved", interleaved)))


def with_gguf_sections(
    model: ModelConfig, config: Config, usual: Sections, *, interleaved: bool = True
) -> ModelConfig:
    """The keys with mrope in their names are ollama's."""
    sections = config.get("rope.dimension_sections", config.get("rope.mrope_section", usual))
    return _with_sections(model, sections, bool(config.get("rope.mrope_interleaved", interleaved)))


def _with_sections(model: ModelConfig, sections: object, interleaved: bool) -> ModelConfig:
    if not (model.rope and isinstance(sections, list) and len(sections) >= 3):
        return model
    if not all(type(size) is int and size >= 0 for size in sections):
        return model
    pairs, (time, lines, columns) = range(model.rope.dimensions // 2), sections[:3]
    if interleaved:  # the axes take turns, and time has what the others leave
        axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
    elif time + lines + columns == len(pairs):
        axes = [0] * time + [1] * lines + [2] * columns
    else:
        return model
    rope = replace(model.rope, axes=tuple(axes))
    layers = tuple(
        tuple(replace(b, rope=rope) if isinstance(b, AttentionConfig) else b for b in layer)
        for layer in model.layers
    )
    return replace(model, rope=rope, layers=layers)
