"""Prints hashes of what the native backend computes, which must be hashes.json on every machine.

python tests/one_text/hashes.py

It needs only an installed Forerun, so it runs under emulators too. The models' bytes come from
models.json and SHAKE-128, and depend on no processor or library.
"""

import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import forerun

HERE = Path(__file__).parent
if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))

from compatibility import fixed_models as fixed  # noqa: E402
from compatibility.logit_hashes import IDS, digest  # noqa: E402
from support.byte_tokens import byte_tokenizer  # noqa: E402

MODELS = json.loads((HERE / "models.json").read_text())
# As in `fixed.BLOCK_SCALES`, for the types whose codes index a table.
SCALES = fixed.BLOCK_SCALES | {"IQ4_NL": ([0], -10), "IQ4_XS": ([0], -14), "Q2_K": ([80, 82], -8)}
SCALES |= {"IQ2_XXS": ([0], -10), "IQ3_S": ([0], -11), "TQ2_0": ([64], -4)}
# Between them, every step of the draw.
DRAWS = (
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 3.0, "min_p": 0.3, "frequency_penalty": 0.2, "speculate": "lookahead"},
)


def folder_of(name, root):
    folder = root / name
    if name in fixed.MODELS:
        return fixed.write_folder(folder, name, "BF16")
    tokenizer = byte_tokenizer(folder)
    tokenizer.add_special_tokens(MODELS[name]["tokens"])
    tokenizer.save(str(folder / "tokenizer.json"))
    for file, content in MODELS[name]["files"].items():
        (path := folder / file).parent.mkdir(exist_ok=True)
        if path.suffix == ".safetensors":
            fixed.write_safetensors(path, {k: _tensor(k, each) for k, each in content.items()})
        else:
            path.write_text(content if path.suffix == ".jinja" else json.dumps(content))
    return folder


def _tensor(name, shape):
    if isinstance(shape, dict):
        return "I64", np.array(shape["is"], "<i8")
    # A low A_log lets a recurrent state last for many tokens.
    return "F32", fixed.values(name, shape) - np.float32(3 * name.endswith("A_log"))


def answers(model, prompt):
    common = {"seed": 7, "max_tokens": 12, "ignore_eos": True, "logprobs": 3}
    results = [model.generate(prompt, **common, **draw) for draw in DRAWS]
    entries = [entry for result in results for entry in result.logprobs]
    return {
        "tokens": digest(np.array([result.tokens for result in results], "<i8")),
        "logprobs": digest(np.array([[(0, e.logprob), *e.top] for e in entries], "<f8")),
    }


def text(model, length=70):
    """70 tokens pass every sliding window; 270 reach a second segment of keys."""
    return {"logits": digest(model.logits(IDS[:length]))} | answers(model, IDS[: length - 3])


def long_text(model):
    return text(model, 270)


def vectors(model):
    return {"vectors": digest(model.embed(["A", "One seed, one text.", "Café, 42! " * 9]))}


def picture(model):
    pixels, file = fixed.integers("picture", 45 * 70 * 3, "u1").reshape(45, 70, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    parts = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "What?"}]
    return answers(model, [{"role": "user", "content": parts}])


# Name -> the model, what is hashed, and options. A tuple is a GGUF file with those types.
CASES = {
    "dense": ("llama", long_text, {"quant": "q8"}),
    "dense, floats": ("gpt2", text, {"quant": "none"}),
    "dense, soft caps": ("gemma2", text, {"quant": "none"}),
    "dense, longrope": ("phi4-mini", text, {"quant": "q8"}),
    "dense, yarn": ("ministral3", long_text, {"quant": "q8"}),
    "dense, borrowed keys": ("gemma4-e2b", text, {"quant": "q8"}),
    "dense, every kind of block": ((*SCALES, "F16"), text, {}),
    "dense, 8-bit cache": ("narrow", long_text, {"kv_cache": "q8"}),
    "dense, calibrated": ("narrow", text, {"quant": "q4"}),
    "dense, adapter": ("narrow", text, {"lora": "adapter"}),
    "experts": ("granitemoe", text, {"quant": "q8"}),
    "experts, sinks": ("gpt_oss", text, {"quant": "none"}),
    "hybrid, delta rule": ("qwen3_5_moe", text, {"quant": "q8"}),
    "hybrid, convolution": ("lfm2", text, {"quant": "q8"}),
    "hybrid, sparse attention": ("qwen4_exp", text, {"quant": "q8"}),
    "encoder": ("bert", vectors, {"quant": "q8"}),
    "encoder, dense layers": ("embedding_gemma", vectors, {"quant": "none"}),
    "picture, Lanczos": ("vision-idefics3", picture, {"quant": "q8"}),
    "picture, three axes": ("vision-qwen3_5", picture, {"quant": "q8"}),
    "picture, pooled": ("vision-gemma4-a4b", picture, {"quant": "q8"}),
}


def hashes(case, root, **more):
    name, use, options = CASES[case]
    if isinstance(name, tuple):
        source = fixed.write_gguf(root, "llama-wide", name, SCALES)
    else:
        source = folder_of(name, root)
    if "lora" in options:
        options = options | {"lora": folder_of(options["lora"], root)}
    with forerun.load(source, backend="native", progress=False, **options, **more) as model:
        return use(model)


def lines(root):
    os.environ["FORERUN_CACHE"] = str(root / "cache")  # so that this machine does the packing
    for number, case in enumerate(CASES):
        yield f' "{case}": {json.dumps(hashes(case, root / str(number)))}'


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        print("{\n" + ",\n".join(lines(Path(root))) + "\n}")
