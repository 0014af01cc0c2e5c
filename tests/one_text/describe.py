"""Prints models.json: the small files and tensor shapes of tiny models that transformers makes.

PYTHONPATH=tests python tests/one_text/describe.py
"""

import json
import tempfile
from pathlib import Path

from safetensors.numpy import load_file
from support import encoders
from support.adapters import save_adapter
from support.families import family_model
from support.tiny import random_model, save_model
from support.vision import VISION_CASES, save_vision_model

_FAMILIES = "granitemoe gpt_oss gemma4-e2b ministral3 qwen3_5_moe lfm2 qwen4_exp".split()  # noqa: SIM905
_NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def saved(root):
    """Yields each folder, and the special tokens that it adds to the byte tokenizer."""
    for name in _FAMILIES:
        yield save_model(root / name, family_model(name)), []
    yield save_model(root / "narrow", random_model(**_NARROW)), []
    save_adapter(root / "adapter", random_model(**_NARROW))
    yield root / "adapter", []
    yield encoders.bert(root / "bert"), []
    yield encoders.embedding_gemma(root / "embedding_gemma"), []
    for name in "idefics3", "qwen3_5", "gemma4-a4b":
        save_vision_model(folder := root / f"vision-{name}", name)
        yield folder, VISION_CASES[name][1].tokens


def described(folder):
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":
            tensors = sorted(load_file(path).items())
            # Floats are filled in later. Integers, such as a hash's multipliers, are kept.
            yield (
                name,
                {k: t.shape if t.dtype.kind == "f" else {"is": t.tolist()} for k, t in tensors},
            )
        elif path.suffix == ".jinja":
            yield name, path.read_text()
        elif path.suffix == ".json" and not name.startswith(("tokenizer", "generation")):
            yield name, json.loads(path.read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        models = {
            f.name: {"tokens": more, "files": dict(described(f))} for f, more in saved(Path(root))
        }
    print("{\n" + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in models.items()) + "\n}")
