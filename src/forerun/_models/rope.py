"""Rotary frequencies, with the scalings that stretch a context."""

import array
import math
from collections.abc import Iterable

from forerun._models.architecture import Rope
from forerun._models.config import Config


def plain_frequencies(base: float, dimensions: int) -> list[float]:
    return [base ** (-i / dimensions) for i in range(0, dimensions, 2)]


def make_rope(frequencies: Iterable[float], magnitude: float = 1.0) -> Rope:
    return Rope(tuple(array.array("f", frequencies)), magnitude)


def scaled_rope(parameters: Config, base: float, dimensions: int) -> Rope:
    """`parameters` has the keys of a transformers config's rope_scaling or rope_parameters."""
    kind = parameters.text("rope_type", parameters.text("type", "default"))
    frequencies = plain_frequencies(base, dimensions)
    if kind == "default":
        return make_rope(frequencies)
    if kind == "linear":
        return make_rope(frequency / parameters.number("factor") for frequency in frequencies)
    if kind == "llama3":
        return make_rope(_llama3(frequency, parameters) for frequency in frequencies)
    raise parameters.unsupported(f"rope scaling of type {kind!r}")


def _llama3(frequency: float, parameters: Config) -> float:
    """Slow dimensions are stretched, fast ones kept, and those between blended."""
    turns = parameters.count("original_max_position_embeddings") * frequency / math.tau
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / parameters.number("factor"))
