"""What a file under `families/` has to say about its models."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forerun._models.config import Config
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm

# Role -> name, with {} for the layer and * for the number of an expert or a shard. Roles with the
# same name are stacked in one fused tensor.
# Names in safetensors files are given without the prefix of the whole model, such as "model.".
HF_TENSORS = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "sinks": "layers.{}.self_attn.sinks",
    "router": "layers.{}.mlp.gate",
    "expert_gate": "layers.{}.mlp.experts.gate_up_proj",
    "expert_up": "layers.{}.mlp.experts.gate_up_proj",
    "expert_down": "layers.{}.mlp.experts.down_proj",
    "shared_router": "layers.{}.mlp.shared_expert_gate",
    "shared_gate": "layers.{}.mlp.shared_expert.gate_proj",
    "shared_up": "layers.{}.mlp.shared_expert.up_proj",
    "shared_down": "layers.{}.mlp.shared_expert.down_proj",
    "final_norm": "norm",
}
HF_EXPERTS_APART = {
    f"expert_{part}": f"layers.{{}}.mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")
}

GGUF_TENSORS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "output": "blk.{}.attn_output",
    "attention_post_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "mlp_post_norm": "blk.{}.post_ffw_norm",
    "sinks": "blk.{}.attn_sinks",
    "router": "blk.{}.ffn_gate_inp",
    "choice": "blk.{}.exp_probs_b",
    "expert_gate": "blk.{}.ffn_gate_exps",
    "expert_up": "blk.{}.ffn_up_exps",
    "expert_down": "blk.{}.ffn_down_exps",
    "shared_router": "blk.{}.ffn_gate_inp_shexp",
    "shared_gate": "blk.{}.ffn_gate_shexp",
    "shared_up": "blk.{}.ffn_up_shexp",
    "shared_down": "blk.{}.ffn_down_shexp",
    "final_norm": "output_norm",
    "head": "output",
}
QKV = ("query", "key", "value")
GGUF_FUSED_QKV = dict.fromkeys(QKV, "blk.{}.attn_qkv")
GGUF_FUSED_EXPERTS = dict.fromkeys(("expert_gate", "expert_up"), "blk.{}.ffn_gate_up_exps")


@dataclass(frozen=True, kw_only=True)
class HfForm:
    """A family as transformers saves it: config.json and safetensors."""

    model_types: tuple[str, ...]
    read: Callable[[Config], ModelConfig]
    # The values of absent keys, where they differ from Llama's. A null in the file overrides one.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)  # Llama's key -> this family's
    refused: tuple[str, ...] = ()  # keys that must be off
    accepted: tuple[str, ...] = ()  # keys that it reads, although most families refuse them
    tensors: Mapping[str, str] = field(default_factory=lambda: HF_TENSORS)
    other_tensors: tuple[Mapping[str, str], ...] = (HF_EXPERTS_APART,)  # names in other files
    # The experts' gate and up rows alternate, and floats are stored as (inputs, outputs).
    alternating_experts: bool = False
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)
    norm_addend: float = 0.0  # added to every norm's weight; GGUF files have it added already
    plain_norms: tuple[str, ...] = ()  # the roles that get no addend


class GgufHeader(NamedTuple):
    config: Config  # the metadata, with the architecture's name as the prefix of its keys
    shapes: Mapping[str, tuple[int, ...]]  # of every tensor
    rope_factors: Mapping[str, Sequence[float]]  # the values of the tensors that scale the rope

    def without(self, *keys: str) -> "GgufHeader":
        return self._replace(config=self.config.without(*keys))


@dataclass(frozen=True, kw_only=True)
class GgufForm:
    """A family as llama.cpp knows it."""

    architecture: str
    read: Callable[[GgufHeader], ModelConfig]
    # Gives the metadata to write beyond the sizes and the rope, without the prefix.
    write: Callable[[ModelConfig], Mapping[str, Any]] = lambda model: {}
    # What llama.cpp can load for this architecture, out of: untied_head, head_dim, qkv_bias,
    # output_bias, mlp_bias, rope_factors and longrope. A model that needs more is not written.
    features: Set[str] = frozenset()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the values of absent keys
    tensors: Mapping[str, str] = field(default_factory=lambda: GGUF_TENSORS)
    other_tensors: tuple[Mapping[str, str], ...] = ()  # names from other versions of the converter
    interleaved: bool = False  # rope's pairs lie side by side in the query and key matrices
    # Whether a marker in a SentencePiece vocabulary swallows the white space after it. GGUF has
    # no key for that.
    marker_strips_space: Callable[[str], bool] = lambda marker: False
    ollama: OllamaForm = OllamaForm()


@dataclass(frozen=True)
class Family:
    name: str
    hf: HfForm
    gguf: GgufForm
    has_mtp: bool = False  # its files may have a prediction layer like Qwen3.5's
