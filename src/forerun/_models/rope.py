"""Rotary frequencies, with the scalings that stretch a context."""

import array
import functools
import math
from dataclasses import dataclass, replace

from forerun._models.config import Config
from forerun._models.exact_math import log, power

USUAL_BASE = 10000.0


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of a head with dimension i + len(frequencies). Empty means no rope."""

    frequencies: tuple[float, ...] = ()  # radians per position, each exactly a float32
    magnitude: float = 1.0  # multiplies the cosines and sines
    axes: tuple[int, ...] = ()  # for each frequency, which of a row's three positions turns it
    parts: int = 1  # equal runs of the frequencies, each of which rotates its own part of a head


@dataclass(frozen=True)
class Yarn:
    """Scales each pair of dimensions by how often it turns within the original context.

    A pair that turns more than `fast` times is left alone. One that turns fewer than `slow` times
    is scaled in full.
    """

    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class RopeConfig:
    """How a rope is made, in terms that both config.json and GGUF can be read into."""

    base: float
    dimensions: int  # how many of a head's dimensions are rotated
    factor: float = 1.0  # divides every frequency, or with yarn the slow ones
    yarn: Yarn | None = None
    divisors: tuple[float, ...] = ()  # one for each frequency
    long_divisors: tuple[float, ...] = ()  # longrope: used instead if the context is stretched
    original: int = 0  # the length before stretching, for yarn and longrope
    magnitude: float = 1.0
    still_pairs: int = 0  # this many of the slowest pairs do not turn at all
    axes: tuple[int, ...] = ()  # of a multimodal rope, as in `Rope`

    def contexts(self, length: int) -> tuple[int, int]:
        """The usual and the longest context of a model whose file states this length."""
        if self.long_divisors:
            return min(self.original, length), length
        # Qwen's instructions for turning yarn on leave the stated length as it was.
        stretched = min(int(self.factor * self.original), 1 << 24) if self.yarn else 0
        return length, max(length, stretched)

    def plain_frequencies(self) -> list[float]:
        return [power(self.base, -i / self.dimensions) for i in range(0, self.dimensions, 2)]

    def for_context(self, context: int) -> Rope:
        return self._stretched if self.long_divisors and context > self.original else self._plain

    @functools.cached_property
    def _plain(self) -> Rope:
        return self._divided_by(self.divisors)

    @functools.cached_property
    def _stretched(self) -> Rope:
        return self._divided_by(self.long_divisors)

    def _divided_by(self, divisors: tuple[float, ...]) -> Rope:
        frequencies = (
            frequency * _blend(self._kept(pair), self.factor) / (divisors[pair] if divisors else 1)
            for pair, frequency in enumerate(self.plain_frequencies())
        )
        turning = array.array("f", frequencies)[: self.dimensions // 2 - self.still_pairs]
        return Rope((*turning, *[0.0] * self.still_pairs), self.magnitude, self.axes)

    def _kept(self, pair: int) -> float:
        """The share of a pair's frequency that `factor` leaves alone."""
        if not self.yarn:
            return 0.0
        first, last = (
            self.dimensions / 2 * (log(self.original / (turns * math.tau)) / log(self.base))
            for turns in (self.yarn.fast, self.yarn.slow)
        )
        if self.yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dimensions - 1)
        return 1 - _clamp((pair - first) / (last - first or 0.001))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * log(max(factor, 1))


def read_base(config: Config, key: str, default: float) -> float:
    if (base := config.number(key, default)) <= 1:
        raise config.invalid(key, "a number above 1")
    return base


def rope_from_parameters(parameters: Config, dimensions: int, length: int) -> RopeConfig:
    """`parameters` has the keys of rope_parameters in a config of transformers 5."""
    plain = RopeConfig(read_base(parameters, "rope_theta", USUAL_BASE), dimensions)
    kind = parameters.text("rope_type", parameters.text("type", "default"))
    # Dynamic scaling starts only past the model's length. A multimodal rope's axes are added later.
    if kind in ("default", "dynamic", "mrope"):
        return plain
    if kind == "proportional":
        turning = int(min(parameters.number("partial_rotary_factor", 1.0), 1) * dimensions // 2)
        factor = parameters.number("factor", 1.0)
        return replace(plain, factor=factor, still_pairs=dimensions // 2 - turning)
    if kind == "linear":
        return replace(plain, factor=parameters.number("factor"))
    original = parameters.count("original_max_position_embeddings", length, least=2)
    if kind == "llama3":
        turns = (original * frequency / math.tau for frequency in plain.plain_frequencies())
        return replace(plain, divisors=tuple(_llama3_divisor(t, parameters) for t in turns))
    factor = parameters.number("factor", length / original)
    if kind == "yarn":
        return _yarn(replace(plain, factor=factor, original=original), parameters)

    if kind in ("longrope", "su"):  # "su" is its name in the first Phi-3 configs
        usual = math.sqrt(1 + log(max(factor, 1)) / log(original))
        return replace(
            plain,
            divisors=parameters.numbers("short_factor", dimensions // 2),
            long_divisors=parameters.numbers("long_factor", dimensions // 2),
            original=original,
            magnitude=parameters.number("attention_factor", usual),
        )
    raise parameters.unsupported(f"rope scaling of type {kind!r}")


def _yarn(rope: RopeConfig, parameters: Config) -> RopeConfig:
    usual = yarn_magnitude(rope.factor)
    over, under = map(parameters.optional_number, ("mscale", "mscale_all_dim"))
    if over and under:
        usual = yarn_magnitude(rope.factor, over) / yarn_magnitude(rope.factor, under)
    yarn = Yarn(
        parameters.optional_number("beta_fast") or Yarn.fast,
        parameters.optional_number("beta_slow") or Yarn.slow,
        parameters.flag("truncate", Yarn.truncate),
    )
    return replace(rope, yarn=yarn, magnitude=parameters.number("attention_factor", usual))


def _llama3_divisor(turns: float, parameters: Config) -> float:
    """Slow dimensions are stretched, fast ones kept, and those between blended."""
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return 1 / _blend(kept, parameters.number("factor"))


def _blend(kept: float, factor: float) -> float:
    return kept + (1 - kept) / factor


def _clamp(share: float) -> float:
    return min(max(share, 0.0), 1.0)
