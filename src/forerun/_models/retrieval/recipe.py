"""What a model's files say of the way from a text to its vector, or from a pair to its score."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from forerun._models.blocks.base import Builder, WeightSource
from forerun._models.checkpoint import Checkpoint
from forerun._models.ops import Activation, Linear
from forerun._models.weight import Weight

# sentence-transformers' names.
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Dense(NamedTuple):
    linear: Linear
    activation: Activation = "identity"

    @property
    def size(self) -> int:
        return self.linear.weight.shape[0]


class Input(NamedTuple):
    """A text or a pair, as the model reads it."""

    ids: "array[int]"
    truncated: bool = False
    unpooled: int = 0  # tokens at the start, which are a prompt's
    second_type: int | None = None  # where the tokens of the second type begin


class Messages(NamedTuple):
    """Inputs go through the model's chat template."""

    variables: Mapping[str, Any]
    structured: bool = False  # a message's content is a list of parts


@dataclass(frozen=True, kw_only=True)
class Recipe:
    use: Literal["embedding", "rerank"]
    hidden_size: int
    bidirectional: bool = False  # an encoder, and not a language model
    writes: bool = False  # it also has a language model's head

    longest: int | None = None  # the most tokens in an input, if the files say
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; each goes before a text
    default_prompt: str = ""
    messages: Messages | None = None
    pair_template: str | None = None  # with {query} and {document}

    pooling: tuple[Pooling, ...]  # their results stand side by side
    pools_prompt: bool = True
    layers: tuple[Dense, ...] = ()  # a score is the first output, less the second if there is one
    # In place of layers: the tokens whose logits are those outputs, as ids or as text.
    answers: tuple[int | str, ...] = ()
    normalized: bool = False
    most_dimensions: int | None = None

    @property
    def width(self) -> int:
        """Of what comes out of the last layer."""
        return self.layers[-1].size if self.layers else len(self.pooling) * self.hidden_size

    @property
    def embedding_size(self) -> int | None:
        size = min(self.width, self.most_dimensions or self.width)
        return size if self.use == "embedding" else None

    @property
    def weights(self) -> list[Weight]:
        return [weight for layer in self.layers for weight in layer.linear if weight]


@dataclass(frozen=True, kw_only=True)
class RetrievalCheckpoint(Checkpoint):
    recipe: Recipe


def with_recipe(checkpoint: Checkpoint, recipe: Recipe, notes: list[str]) -> Checkpoint:
    own = {each.name: getattr(checkpoint, each.name) for each in fields(Checkpoint)}
    own["notes"] = (*checkpoint.notes, *notes)
    return RetrievalCheckpoint(**own, recipe=recipe)


def dense(
    source: WeightSource,
    role: str,
    shape: tuple[int, int],
    bias: bool,
    activation: Activation = "identity",
) -> Dense:
    """It runs once for a whole text, so quantising it would gain nothing."""
    outputs, inputs = shape
    linears = Builder(inputs, 0, source).linears({role: outputs}, inputs, bias, use="float")
    return Dense(linears[0], activation)
