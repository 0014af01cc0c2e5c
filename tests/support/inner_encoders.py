"""A tiny vision model's GGUF files: llama.cpp's two, or the one that ollama's converter writes."""

import json
import re

import gguf
from safetensors.numpy import load_file

from support.gguf_metadata import gguf_contents, write_values

# As in ollama's convert_gemma3.go and convert_qwen3vl.go.
_OLLAMAS = {
    r"^(model\.)?vision_tower(\.vision_model)?(\.embeddings)?|^model\.visual": "v",
    r"^(model\.)?multi_modal_projector": "mm",
    r"encoder\.layers|blocks": "blk",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.out_proj": "attn_output",
    r"input_projection_weight": "input_projection.weight",
    r"patch_embed\.proj": "patch_embed",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"deepstack_merger_list": "deepstack_merger",
}


def _encoder(folder):
    """Its config's keys as GGUF has them, and its tensors."""
    config = json.loads((folder / "config.json").read_text())
    vision = config["vision_config"]
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    keys = {
        "block_count": vision.get("depth") or vision["num_hidden_layers"],
        "embedding_length": vision["hidden_size"],
        "attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": vision["patch_size"],
        "image_mean": pixels["image_mean"],
        "image_std": pixels["image_std"],
    }
    if "depth" in vision:
        keys |= {"spatial_merge_size": 2, **pixels["size"]}
        if "vl" in config["model_type"]:
            keys["deepstack_visual_indexes"] = vision["deepstack_visual_indexes"]
    else:
        keys |= {key: vision[key] for key in ["image_size"]}
        keys["feed_forward_length"] = vision["intermediate_size"]
    tensors = {
        name: values + name.endswith("soft_emb_norm.weight")
        for name, values in load_file(folder / "model.safetensors").items()
        if re.search("vision_tower|visual|multi_modal", name)
    }
    return keys, tensors, config


def write_mmproj(path, folder, **changes):
    """For a Gemma 3."""
    keys, tensors, config = _encoder(folder)
    keys |= {"projection_dim": config["text_config"]["hidden_size"], "projector.scale_factor": 2}
    metadata = {f"clip.vision.{key}": value for key, value in (keys | changes).items()}
    metadata |= {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    names, written = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, values in tensors.items():
        name = re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
        name = name.removeprefix("model.").replace("_weight", ".weight")
        written[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return write_values(path, "clip", metadata | {"clip.projector_type": "gemma3"}, written)


def write_as_ollama(path, folder, text=None):
    """`text` is as from `gguf_contents`, for a family that Forerun does not export."""
    architecture, metadata, written = text or gguf_contents(folder)
    keys, tensors, config = _encoder(folder)
    metadata = metadata | {f"{architecture}.vision.{key}": value for key, value in keys.items()}
    if rows := config.get("mm_tokens_per_image"):
        metadata[f"{architecture}.mm.tokens_per_image"] = rows
    for name, values in tensors.items():
        for old, new in _OLLAMAS.items():
            name = re.sub(old, new, name)
        if "attn_qkv" in name:
            for part, third in zip("qkv", values.reshape(3, -1, *values.shape[1:]), strict=True):
                written[name.replace("qkv", part)] = third
        else:
            written[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    return write_values(path, architecture, metadata, written)
