"""The picture encoder within one of ollama's own model files, as llama.cpp's mmproj would be."""

import math
from dataclasses import replace
from typing import Any

from forerun._formats.gguf import GgufFile
from forerun._models.families.vision import vision_families
from forerun._models.ollama_form import OllamaHeader

# Part of a tensor's name -> llama.cpp's, in this order. One table serves all families.
_NAMES = {
    "v.patch_embedding.": "v.patch_embd.",
    "v.patch_embed.": "v.patch_embd.",
    "v.position_embedding.": "v.position_embd.",
    "v.pos_embed.": "v.position_embd.",
    "v.post_layernorm.": "v.post_ln.",
    "v.merger.norm.": "v.post_ln.",
    "v.merger.linear_fc1.": "mm.0.",
    "v.merger.linear_fc2.": "mm.2.",
    "mm.mm_": "mm.",
    ".layer_norm": ".ln",
    ".norm1.": ".ln1.",
    ".norm2.": ".ln2.",
    ".attn_output.": ".attn_out.",
    ".linear_fc": ".fc",
    ".mlp.fc1.": ".ffn_up.",
    ".mlp.fc2.": ".ffn_down.",
}
_PATCH, _POSITIONS, _UP = "v.patch_embd.weight", "v.position_embd.weight", "v.blk.0.ffn_up.weight"


def inner_mmproj(file: GgufFile, architecture: str) -> GgufFile | None:
    """`file` is as ollama wrote it; `architecture` is llama.cpp's name for its language model."""
    family = next((each for each in vision_families() if architecture in each.architectures), None)
    prefix = f"{file.metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in file.metadata.items()}
    # It writes an empty value for what a config lacks.
    keys: dict[str, Any] = {k: v for k, v in own.items() if k.startswith("vision.") and v}
    tensors = {name: each for name, each in file.tensors.items() if name.startswith(("v.", "mm."))}
    header = OllamaHeader(file, {}, {}, tensors)
    for old, new in _NAMES.items():
        header.rename(old, new)
    layers = keys.get("vision.deepstack_visual_indexes")
    for number, layer in enumerate(layers if isinstance(layers, list) else ()):
        header.rename(f"v.deepstack_merger.{number}.", f"v.deepstack.{layer}.")
    tensors = header.tensors
    if not (family and tensors.keys() >= {_PATCH, _POSITIONS, _UP}):
        return None
    patch = tensors[_PATCH]
    if "vision.spatial_merge_size" in keys:  # its kernel has frames, so two axes are joined
        tensors[_PATCH] = replace(patch, shape=(patch.shape[0] // 3, 3, *patch.shape[1:]))
    derived = {
        "has_vision_encoder": True,
        "use_gelu": True,
        "projector_type": family.projector_type,
        "vision.projection_dim": own.get("embedding_length"),
        "vision.feed_forward_length": tensors[_UP].shape[0],
        "vision.image_size": math.isqrt(tensors[_POSITIONS].shape[0]) * patch.shape[-1],
        "vision.image_min_pixels": keys.get("vision.shortest_edge"),
        "vision.image_max_pixels": keys.get("vision.longest_edge"),
    }
    if isinstance(rows := own.get("mm.tokens_per_image"), int) and rows > 0:
        side = math.isqrt(tensors[_POSITIONS].shape[0])
        derived["vision.projector.scale_factor"] = side // math.isqrt(rows)
    metadata = {f"clip.{key}": value for key, value in (derived | keys).items() if value}
    return GgufFile(file.path, metadata | {"general.architecture": "clip"}, tensors)
