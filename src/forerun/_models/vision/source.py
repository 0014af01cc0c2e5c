"""What a family reads its picture encoder from, and how it asks for the weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from forerun._errors import ModelError, SettingError
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor
from forerun._models.blocks.base import WeightSpec
from forerun._models.config import Config
from forerun._models.encoder import EncoderBuilder
from forerun._models.finder import Finder
from forerun._models.model_config import ModelConfig
from forerun._models.ops import Linear
from forerun._models.vision.base import Vision
from forerun._models.weight import Weight

USUAL_MAX_TOKENS = 2048


class Misfit(ModelError):
    """An mmproj file belongs to another model."""


@dataclass(frozen=True, kw_only=True)
class VisionSource:
    place: Path  # the folder, or the mmproj file
    config: Config  # all of config.json; or the mmproj's keys, after "clip.vision."
    processor: Config  # the keys of preprocessor_config.json, as far as the files have them
    tensors: Mapping[str, StoredTensor]  # a folder's names are given without "model."
    text: Config  # the language model's: text_config, or its GGUF keys after the architecture
    model: ModelConfig
    max_tokens: int | None  # the image_max_tokens option

    def token_limit(self, least: int) -> int:
        """`least` is the fewest rows that a picture can have."""
        if self.max_tokens and self.max_tokens < least:
            raise SettingError(
                f"image_max_tokens is {self.max_tokens}, but a picture takes at least {least} "
                "tokens in this model; ask for that many or more"
            )
        return self.max_tokens or max(least, USUAL_MAX_TOKENS)

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """For a size that no key gives."""
        if name not in self.tensors or len(self.tensors[name].shape) != axes:
            raise ModelError(
                f"{self.place} has no tensor {name} of rank {axes}; download or convert it again"
            )
        return self.tensors[name].shape

    def has_token(self, token: str) -> bool:
        """Whether the language model's GGUF file has it."""
        tokens = self.text.values.get("tokenizer.ggml.tokens")
        return isinstance(tokens, list) and token in tokens

    def misfit(self, why: str) -> Misfit:
        return Misfit(
            f"{self.place} belongs to another model than {self.text.path.name}: {why}; "
            "use the mmproj file that was published with the model"
        )


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """What a file under `families/vision/` has to say about its picture encoders."""

    model_types: tuple[str, ...]  # of a whole config.json
    read_hf: Callable[[VisionSource], Vision]
    projector_type: str  # llama.cpp's name for it
    architectures: tuple[str, ...]  # of the language models that its mmproj files go with
    tokens: tuple[str, ...]  # that those have in their vocabulary
    read_gguf: Callable[[VisionSource], Vision]


class VisionBuilder(EncoderBuilder):
    """`names` are as for a `Finder`."""

    def __init__(
        self,
        source: VisionSource,
        hidden_size: int,
        *names: Mapping[str, str],
        norm_addends: Mapping[str, float] | None = None,
    ) -> None:
        self._names = names
        # The tensor of one number may have no axis at all.
        self._tensors = {
            name: stored if stored.shape else replace(stored, shape=(1,))
            for name, stored in source.tensors.items()
        }
        self._finder = Finder(
            source.place, self._tensors, names, norm_addends=norm_addends or {}, prefix="vision."
        )
        super().__init__(hidden_size, 0, self._finder)

    def kernel(self, role: str, *inputs: int, bias: bool) -> Linear:
        """A convolution whose stride is its size, as a projection of flattened patches."""
        spec = WeightSpec(role, "weight", None, (self.hidden_size, *inputs), use="float")
        weight = replace(self._finder.weight(spec), shape=(self.hidden_size, math.prod(inputs)))
        self.weights.append(weight)
        return Linear(weight, self.vector(role, self.hidden_size, kind="bias") if bias else None)

    def transposed(self, role: str, outputs: int, inputs: int) -> Linear:
        """A projection that is stored as (inputs, outputs)."""
        weight = self._finder.weight(WeightSpec(role, "weight", None, (inputs, outputs)))
        if (stored := weight.stored).type not in FLOAT_TYPES:
            raise ModelError(
                f"tensor {stored.name} in {stored.path} is quantised, which it must not be; "
                "convert it again"
            )
        self.weights.append(replace(weight, shape=(outputs, inputs), transposed=True))
        return Linear(self.weights[-1])

    def finish(self) -> tuple[Weight, ...]:
        """All the weights. Refuses a layer's tensor that was not asked for: it would matter."""
        names = (name for each in self._names for name in each.values())
        layers = tuple({name.partition("{}")[0] for name in names if "{}" in name})
        must_use = [t.name for name, t in self._tensors.items() if name.startswith(layers)]
        self._finder.require_used(self.weights, must_use, "a picture encoder")
        return tuple(self.weights)
