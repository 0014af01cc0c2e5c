"""Exported programs for tests, and what it means for one to agree with the native backend."""

import json
import subprocess
import sys

import torch

from forerun._cli import main
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings
from support.oracle import gumbel_noise, penalised, reference_logits

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}
FILTERS = {"temperature": 1.4, "top_k": 12, "top_p": 0.9, "min_p": 0.03}
_NEAR_TIE = 0.1  # the native backend rounds its keys and values to 16 bits


def export(target, source, *flags):
    """In this process, which has imported PyTorch already."""
    assert main(["export", str(target), "-m", str(source), "--no-progress", *flags]) == 0
    return target


def agreement(reference, prompt, settings, ours, native):
    """How many tokens agree. Where they part, transformers must call the two a near-tie."""
    assert len(ours) == len(native)
    at = next(
        (i for i, pair in enumerate(zip(ours, native, strict=True)) if len({*pair}) > 1), None
    )
    if at is None:
        return len(ours)
    chosen = {key: settings[key] for key in (*PENALTIES, "logit_bias") if key in settings}
    scores = penalised(
        reference_logits(reference, prompt + ours[:at])[-1], prompt, ours[:at], **chosen
    )
    if settings["temperature"]:
        stream = sampling_for(GenerationSettings(), settings["seed"], 0, len(scores)).noise_seed
        scores = scores / settings["temperature"] + gumbel_noise(stream, at, len(scores))
    assert abs(scores[ours[at]] - scores[native[at]]) < _NEAR_TIE, (at, ours, native)
    return at


_META_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn.": "attention.w",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "_proj": "",
}


def export_llm(target, reference, *overrides):
    """A Llama of transformers', through ExecuTorch's own exporter."""
    config, weights = reference.config, {}
    for name, tensor in reference.state_dict().items():
        for theirs, metas in _META_NAMES.items():
            name = name.replace(theirs, metas)
        weights[name] = tensor
    params = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    torch.save(weights, target.with_suffix(".pth"))
    target.with_suffix(".json").write_text(json.dumps(params))
    arguments = [
        f"base.checkpoint={target.with_suffix('.pth')}",
        f"base.params={target.with_suffix('.json')}",
        f"export.output_name={target}",
        *overrides,
    ]
    command = [sys.executable, "-m", "executorch.extension.llm.export.export_llm", *arguments]
    done = subprocess.run(command, cwd=target.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return target
