"""LoRA adapters with random factors, made and saved by peft."""

import copy
import subprocess
import sys
import warnings

import peft
import torch

_DRIVER = """
import runpy, sys
source, *jobs = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.granite import GraniteHybridModel
GraniteHybridModel.get_attn_layers = lambda self: list(range(self.block_count))
from conversion.qwen import Qwen3_5MoeTextModel, Qwen3_5TextModel
Qwen3_5MoeTextModel.no_mtp = Qwen3_5TextModel.no_mtp = True  # these tiny models have none
for job in jobs:
    base, folder, kind = job.split("::")
    out = f"{folder}-{kind}.gguf"
    sys.argv = ["convert", folder, "--base", base, "--outtype", kind, "--outfile", out]
    runpy.run_path(source + "/convert_lora_to_gguf.py", run_name="__main__")
"""


def linear_names(model):
    """Every linear layer but the head. peft's "all-linear" would take experts too."""
    kinds = "Linear", "Conv1D"
    names = (name for name, module in model.named_modules() if type(module).__name__ in kinds)
    return [name for name in names if name != "lm_head"]


def save_adapter(folder, base, seed=1, std=0.1, dtype=torch.float32, **config):
    """Returns peft's model, as it is loaded from the folder. The base is not changed."""
    config = {"r": 5, "lora_alpha": 7, "target_modules": linear_names(base)} | config
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.normal_(std=std).to(dtype)
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(model.unload(), folder).eval()


def convert_adapters(jobs):
    """For each (base's folder, adapter's folder, type), llama.cpp writes FOLDER-TYPE.gguf."""
    from benchmarks.ggufs import llama_cpp_source

    jobs = ["::".join(map(str, job)) for job in jobs]
    command = [sys.executable, "-c", _DRIVER, llama_cpp_source(), *jobs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
