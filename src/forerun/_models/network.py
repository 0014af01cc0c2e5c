"""A model's weights, arranged for the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

from forerun._models.architecture import Architecture, Rope
from forerun._models.weight import Weight

# Given a role ("query.weight"), a layer or None, and the shape it must have.
FindWeight = Callable[[str, int | None, tuple[int, ...]], Weight]


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    gain: Weight
    bias: Weight | None
    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Attention:
    layer: int
    scale: float
    rope: Rope
    window: int | None
    cap: float | None
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    attention: Attention
    output: Linear
    attention_post_norm: Norm | None
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    mlp_post_norm: Norm | None


@dataclass(frozen=True)
class ModelInfo:
    """What a model's user sees of its shape. An exported program keeps only this."""

    family: str
    layers: int
    parameters: int
    vocab_size: int
    context: int


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    embedding: Weight
    positions: Weight | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    weights: tuple[Weight, ...]  # each once, in the order of use

    @property
    def model_info(self) -> ModelInfo:
        a, parameters = self.architecture, sum(weight.size for weight in self.weights)
        return ModelInfo(a.family, a.layers, parameters, a.vocab_size, a.context)


def build_network(a: Architecture, find: FindWeight) -> Network:
    weights: list[Weight] = []

    def weight(role: str, layer: int | None, *shape: int) -> Weight:
        weights.append(find(role, layer, shape))
        return weights[-1]

    def linear(role: str, layer: int, outputs: int, inputs: int, bias: bool) -> Linear:
        matrix = weight(f"{role}.weight", layer, outputs, inputs)
        return Linear(matrix, weight(f"{role}.bias", layer, outputs) if bias else None)

    def norm(role: str, layer: int | None, width: int = a.hidden_size) -> Norm:
        gain = weight(f"{role}.weight", layer, width)
        bias = weight(f"{role}.bias", layer, width) if a.layer_norm else None
        return Norm(gain, bias, a.norm_epsilon, a.layer_norm)

    def layer(i: int) -> Layer:
        query_width, kv_width = a.heads * a.head_dim, a.kv_heads * a.head_dim
        return Layer(
            attention_norm=norm("attention_norm", i),
            query=linear("query", i, query_width, a.hidden_size, a.qkv_bias),
            key=linear("key", i, kv_width, a.hidden_size, a.qkv_bias),
            value=linear("value", i, kv_width, a.hidden_size, a.qkv_bias),
            attention=Attention(
                layer=i,
                scale=a.attention_scale,
                rope=a.ropes[i],
                window=a.windows[i],
                cap=a.attention_cap,
                query_norm=norm("query_norm", i, a.head_dim) if a.head_norms else None,
                key_norm=norm("key_norm", i, a.head_dim) if a.head_norms else None,
            ),
            output=linear("output", i, a.hidden_size, query_width, a.output_bias),
            attention_post_norm=norm("attention_post_norm", i) if a.post_norms else None,
            mlp_norm=norm("mlp_norm", i),
            gate=linear("gate", i, a.intermediate_size, a.hidden_size, a.mlp_bias)
            if a.gated
            else None,
            up=linear("up", i, a.intermediate_size, a.hidden_size, a.mlp_bias),
            down=linear("down", i, a.hidden_size, a.intermediate_size, a.mlp_bias),
            mlp_post_norm=norm("mlp_post_norm", i) if a.post_norms else None,
        )

    embedding = weight("embedding.weight", None, a.vocab_size, a.hidden_size)
    positions = None
    if a.learned_positions:
        positions = weight("positions.weight", None, a.learned_positions, a.hidden_size)
    layers = tuple(layer(i) for i in range(a.layers))
    final_norm = norm("final_norm", None)
    head = embedding if a.tied_head else weight("head.weight", None, a.vocab_size, a.hidden_size)
    return Network(a, embedding, positions, layers, final_norm, Linear(head), tuple(weights))
