"""The fused operations that blocks are written in, and that each backend implements."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from forerun._models.caches import CacheLayer, StatePart
from forerun._models.rope import Rope
from forerun._models.weight import Weight

Activation = Literal["silu", "gelu_tanh", "sigmoid", "identity", "gelu", "tanh"]
Value = TypeVar("Value")  # a backend's tensor, of shape (rows of the step, some width)


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class Norm(NamedTuple):
    weight: Weight
    bias: Weight | None
    epsilon: float
    centred: bool  # LayerNorm instead of RMSNorm


class Temperature(NamedTuple):
    """Multiplies a query by 1 + scale * log(1 + position // length)."""

    scale: float
    length: int


class AttentionParams(NamedTuple):
    cache: CacheLayer
    scale: float
    rope: Rope
    cap: float | None
    query_norm: Norm | None
    key_norm: Norm | None
    value_epsilon: float | None = None  # if set, each value head gets an RMSNorm without weights
    sinks: Weight | None = None  # for each head, one more score in the softmax, with no value
    temperature: Temperature | None = None
    block_size: int = 0  # with a selection: the slots in each of its blocks
    ahead: int | None = None  # the most slots after its own that a row sees; None: up to its bound


class IndexerParams(NamedTuple):
    cache: CacheLayer  # of one head. Only the key in each block's last slot is ever read
    rope: Rope
    query_norm: Norm
    key_norm: Norm
    block_size: int
    blocks: int  # how many to choose


class Routing(NamedTuple):
    """How a router's scores choose a row's experts, and weigh them. Ties go to the lower index."""

    used: int
    sigmoid: bool = False  # weights are the sigmoid of each score, instead of a softmax over all
    normalized: bool = True  # the chosen weights are divided by their sum (plus 1e-6 with sigmoid)
    scale: float = 1.0  # then they are multiplied by this
    choice_bias: Weight | None = None  # with sigmoid: added to the weights only to choose
    expert_scales: Weight | None = None  # a last factor for each expert's weight


class Clamp(NamedTuple):
    """gpt-oss's SwiGLU: g * sigmoid(alpha * g) * (u + 1), where g <= limit and |u| <= limit."""

    alpha: float
    limit: float


class ExpertsParams(NamedTuple):
    """Each weight and bias has the rows of all the experts, one expert after another."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation
    clamp: Clamp | None  # instead of the activation
    routing: Routing


class ConvolutionParams(NamedTuple):
    state: StatePart  # the last (taps - 1) * dilation inputs
    taps: int
    dilation: int
    weight: Weight | None  # (channels, taps) flattened, the oldest tap first; None: their mean
    bias: Weight | None
    activation: Activation


class DeltaRuleParams(NamedTuple):
    state: StatePart  # (value heads, key_dim, value_dim rounded up to 16)
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value head h has key head h % key_heads; else h // (value_heads // key_heads)
    rates: Weight  # for each value head
    log_rates: bool  # the rate is -exp of what `rates` holds
    time_step_bias: Weight


class NgramHashing(NamedTuple):
    """The heads are for n = 2, then for n = 3 and so on, equally many for each.

    A head's row is offset + (token * multipliers[0] ^ previous token * multipliers[1] ^ ...) % size
    over n tokens.
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]


class NgramParams(NamedTuple):
    state: StatePart  # the last len(multipliers) - 1 tokens
    hashing: NgramHashing
    boundary: int  # stands for the tokens before the text, and before an earlier one of this id


class Ops(Protocol[Value]):
    """A backend executes these, or records them. It knows the step's tokens and positions.

    An operation never changes its inputs as far as a block can tell. Those with a state need all
    of the step's rows, so they come before `select_rows`.
    """

    shared: dict[str, Value]  # values that a block leaves for later ones

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Value:
        """table[token] * scale + positions[position]"""

    def look_up(self, table: Weight, scale: float) -> Value:
        """table[token] * scale, from a table that stays on disk."""

    def look_up_ngrams(self, table: Weight, params: NgramParams) -> Value:
        """Each head's row of a table that stays on disk, side by side."""

    def project(
        self, x: Value, norm: Norm | None, linears: Sequence[Linear], scale: float = 1.0
    ) -> Sequence[Value]:
        """linear(norm(x)) * scale for each linear. They are one of the network's stacks."""

    def attend(
        self,
        queries: Value,
        keys: Value | None,
        values: Value | None,
        params: AttentionParams,
        selection: Value | None = None,
    ) -> Value:
        """Applies head norms and rope, caches the keys and values, and attends for each query.

        Without keys and values, it reads those that an earlier block put in the same cache. With a
        selection, a row sees the chosen blocks and the slots after its last whole block.
        """

    def select_blocks(self, queries: Value, keys: Value, params: IndexerParams) -> Value:
        """For each row, the numbers of the whole blocks up to its slot that score highest.

        Heads get their norm and rope, a key at the position of its block's first slot. A block's
        score is the sum of relu(query head . key). Ties go to the earlier block.
        """

    def ffn_up(
        self, x: Value, norm: Norm | None, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        """activation(gate(norm(x))) * up(norm(x)); without a gate, activation(up(norm(x)))."""

    def experts(
        self,
        residual: Value | None,
        x: Value,
        norm: Norm | None,
        scores: Value,
        params: ExpertsParams,
    ) -> Value:
        """residual + the weighted sum of the chosen experts' gated MLPs of norm(x)."""

    def convolve(self, x: Value, params: ConvolutionParams) -> Value:
        """A causal convolution of each column along the sequence, and then the activation."""

    def delta_rule(self, qkv: Value, beta: Value, alpha: Value, params: DeltaRuleParams) -> Value:
        """The gated delta rule. For each value head, with q and k of unit length (epsilon 1e-6):

        S *= exp(rate * softplus(alpha + time_step_bias))
        S += outer(k, sigmoid(beta) * (v - k @ S))
        result = q @ S / sqrt(key_dim)
        """

    def linear_residual(
        self, residual: Value | None, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        """residual + norm(linear(x) * scale)"""

    def normalize(
        self, x: Value, norm: Norm, size: int | None = None, residual: Value | None = None
    ) -> Value:
        """residual + norm(x). With `size`, each run of that many columns is normalised alone.

        The weight is then as wide as one run, or as all of them.
        """

    def activate(self, x: Value, activation: Activation, factor: Value | None = None) -> Value:
        """activation(x) * factor. `x` may be a single column, for all of the factor's."""

    def add(self, x: Value, y: Value) -> Value: ...

    def scale(self, x: Value, factor: Weight) -> Value:
        """`factor` is one number."""

    def columns(self, x: Value, start: int, width: int, like: Value) -> Value:
        """Some columns of `x`, for the rows that `like` has."""

    def spread(
        self, streams: Value | None, x: Value, count: int, weights: Value | None, scale: float
    ) -> Value:
        """`count` streams side by side. Stream i is streams[i] + x * weights[i] * scale."""

    def mean_of_streams(self, streams: Value, count: int) -> Value: ...

    def match_streams(self, keys: Value, queries: Value, count: int) -> Value:
        """For each stream, sign(d) * sqrt(max(|d|, 1e-6)), where d = key . query / sqrt(width)."""

    def select_rows(self, x: Value) -> Value:
        """Keeps only the output rows: those that some span wants a result for."""

    def lm_head(
        self, x: Value, norm: Norm | None, linear: Linear, scale: float, cap: float | None
    ) -> Value:
        """linear(norm(x)) * scale, then cap * tanh(that / cap), for the rows that need logits."""

    def hidden_states(self, x: Value, norm: Norm | None) -> Value:
        """norm(x), for the rows whose hidden states are wanted."""
