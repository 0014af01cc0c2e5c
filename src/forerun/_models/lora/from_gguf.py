"""An adapter that llama.cpp's convert_lora_to_gguf.py wrote."""

from collections import defaultdict
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf import read_gguf
from forerun._formats.handles import ModelFiles
from forerun._formats.tensors import StoredTensor
from forerun._models.config import Config
from forerun._models.lora.stored import Factors, StoredAdapter, paired, unsupported

_REFUSED = {
    "adapter.alora.invocation_tokens": "aLoRA's invocation tokens",
    "adapter.lora.prompt_prefix": "a prefix for prompts",
}


def read_gguf_adapter(path: Path, files: ModelFiles) -> StoredAdapter:
    file = read_gguf(path, files)
    config = Config(path, file.metadata)
    if config.get("general.type") != "adapter":
        raise ModelError(
            f"{path} is not a LoRA adapter; give lora a PEFT folder, or a file from llama.cpp's "
            "convert_lora_to_gguf.py"
        )
    if (kind := config.text("adapter.type")) != "lora":
        raise unsupported(path, f"the type {kind!r}", "use a LoRA adapter")
    for key, what in _REFUSED.items():
        if config.get(key):
            raise unsupported(path, f"{what} ({key})", "use a plain LoRA adapter")
    alpha = config.optional_number("adapter.lora.alpha")

    halves = defaultdict[str, dict[str, StoredTensor]](dict)
    for name, tensor in file.tensors.items():
        module, _, letter = name.rpartition(".weight.lora_")
        if not module or letter not in ("a", "b"):
            raise unsupported(path, f"a trained tensor that is no LoRA factor ({name})")
        halves[module][letter] = tensor
    modules = {}
    for module, both in halves.items():
        a, b = paired(path, module, both)
        modules[module] = Factors(a, b, alpha / b.shape[1] if alpha else 1.0)
    return StoredAdapter(
        path=path, architecture=config.text("general.architecture"), modules=modules
    )
