"""Changing a saved model, and reading it back with transformers."""

import safetensors.torch
import torch
import transformers


def reloaded(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, attn_implementation="eager", dtype=torch.float32).eval()


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path)


def with_one_change(values, wrongs):
    for key, value in values.items():
        inner = with_one_change(value, wrongs) if isinstance(value, dict) else []
        yield from (values | {key: other} for other in [*wrongs, *inner])
