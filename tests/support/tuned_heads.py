"""Random tuned heads, and their layers in PyTorch, written from docs/draft-heads.md."""

import numpy as np
import torch

from forerun._api.opening import open_checkpoint
from forerun._formats.handles import ModelFiles
from forerun._tune.layers import Shape, random_tensors


def network_of(path):
    return open_checkpoint(path, None, ModelFiles()).network


def noisy_tensors(hidden, seed=0):
    """Two blocks, with every tensor off its starting value."""
    rng = np.random.default_rng(seed)
    tensors = random_tensors(Shape(hidden, 64, 96, 2), rng)
    return {k: v + 0.1 * rng.standard_normal(v.shape, np.float32) for k, v in tensors.items()}


def next_state(tensors, state, token, previous):
    """`token` and `previous` are embeddings."""
    f = torch.nn.functional
    inputs = torch.cat([state, token, previous], -1)
    x = f.linear(inputs, tensors["input.weight"], tensors["input.bias"])
    for n in range(sum(name.endswith("gate.weight") for name in tensors)):
        norm, gate, up, down = (
            tensors[f"blocks.{n}.{part}.weight"] for part in ("norm", "gate", "up", "down")
        )
        y = f.rms_norm(x, norm.shape, norm, 1e-6)
        x = x + f.linear(f.silu(f.linear(y, gate)) * f.linear(y, up), down)
    return f.linear(x, tensors["output.weight"], tensors["output.bias"]) + tensors["carry"] * state
