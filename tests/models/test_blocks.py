"""A new kind of block needs no change to the forward pass, and may be refused by name."""

import dataclasses
from typing import ClassVar

import numpy as np
import pytest
import torch
from support.oracle import reference_logits
from support.tiny import random_model, save_model
from support.torch_devices import load_torch

import forerun
from forerun._backends.native import backend as native_backend
from forerun._backends.torch import backend as torch_backend
from forerun._cli import main
from forerun._models import families
from forerun._models.blocks.mlp import Mlp, MlpConfig

IDS = list(range(3, 60))


@dataclasses.dataclass(frozen=True)
class TwinMlp:
    """Two MLPs side by side, so that two results of one operation and width are alive at once."""

    name: ClassVar[str] = "twin_mlp"
    cache: ClassVar[None] = None
    mlp: Mlp

    def run(self, ops, x, *, select_rows):
        m = self.mlp
        first, second = (
            ops.ffn_up(x, m.norm, m.gate, m.up, kind) for kind in ("silu", "gelu_tanh")
        )
        y = ops.linear_residual(x, first, m.down, None, 1.0)
        third = ops.ffn_up(x, m.norm, m.gate, m.up, "silu")  # x has to be as it was
        y = ops.linear_residual(y, second, m.down, None, 0.5)
        return ops.linear_residual(y, third, m.down, None, -0.25)


@dataclasses.dataclass(frozen=True)
class TwinMlpConfig:
    mlp: MlpConfig

    def build(self, builder):
        return TwinMlp(self.mlp.build(builder))


@pytest.fixture
def twin_folder(tiny_folder, monkeypatch):
    llama = families.hf_family("llama")

    def read(config):
        model = llama.hf.read(config)
        layers = [(attention, TwinMlpConfig(mlp)) for attention, mlp in model.layers]
        return dataclasses.replace(model, layers=layers)

    twin = dataclasses.replace(llama, hf=dataclasses.replace(llama.hf, read=read))
    monkeypatch.setattr(families, "all_families", lambda: [twin])
    return tiny_folder


class TwinActivation(torch.nn.Module):
    def forward(self, x):
        gelu = torch.nn.functional.gelu(x, approximate="tanh")
        return 0.75 * torch.nn.functional.silu(x) + 0.5 * gelu


def test_a_block_that_is_written_in_the_operations_runs_on_both_backends(twin_folder, monkeypatch):
    for backend in native_backend, torch_backend:
        monkeypatch.setattr(backend, "BLOCKS", (*backend.BLOCKS, TwinMlp.name))
    reference = random_model()
    for layer in reference.model.layers:
        layer.mlp.act_fn = TwinActivation()
    for model in forerun.load(twin_folder, quant="none"), load_torch(twin_folder):
        np.testing.assert_allclose(model.logits(IDS), reference_logits(reference, IDS), atol=0.03)
    with pytest.raises(forerun.ModelError, match='twin_mlp blocks, which quant="q4" does not'):
        forerun.load(twin_folder, quant="q4")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_backend_refuses_a_block_by_name(twin_folder, backend):
    with pytest.raises(forerun.ModelError, match=f"twin_mlp blocks, which the {backend} backend"):
        forerun.load(twin_folder, backend=backend)


@pytest.mark.parametrize("ending", ["gguf", "onnx", "pte"])
def test_an_export_refuses_a_block_by_name(twin_folder, tmp_path, capsys, ending):
    assert main(["export", "-m", str(twin_folder), str(tmp_path / f"model.{ending}")]) == 1
    assert "has twin_mlp blocks" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_buffers_of_a_plan_do_not_grow_with_its_layers(tmp_path, monkeypatch):
    add_tensor, counts = native_backend._native.Plan.add_tensor, []

    def counted(plan, *shape):
        counts[-1] += 1
        return add_tensor(plan, *shape)

    monkeypatch.setattr(native_backend._native.Plan, "add_tensor", counted)
    for layers in 2, 9:
        counts.append(0)
        forerun.load(save_model(tmp_path / str(layers), random_model(num_hidden_layers=layers)))
    assert 0 < counts[0] == counts[1] < 16
