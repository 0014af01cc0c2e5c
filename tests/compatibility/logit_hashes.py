"""Hashes what the native backend computes. As a script, it prints the hashes of every case:

PYTHONPATH=tests python -m compatibility.logit_hashes
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np

import forerun
from compatibility.fixed_models import BLOCK_SCALES, MODELS, integers, write_folder, write_gguf

# Past every sliding window, and into a third segment of 256 keys.
IDS = (integers("text", 530, "<u2") % 259).tolist()

# A case is "model/file/stored types/quant", and then perhaps "/context".
_FAMILIES = [name for name in MODELS if name != "llama-wide"]
CASES = [
    *(f"{name}/safetensors/F32/{quant}" for name in _FAMILIES for quant in ("none", "q8", "q4")),
    *(f"{name}/gguf/Q8_0/auto" for name in _FAMILIES if "gguf_tensors" in MODELS[name]),
    "phi4-mini/safetensors/F32/none/600",  # longrope's long factors
    "phi4-mini/gguf/Q8_0/auto/600",
    *(
        f"{name}/safetensors/{kind}/{quant}"
        for name in ("llama", "gemma3", "gpt2")
        for kind in ("F16", "BF16")
        for quant in ("none", "q8")
    ),
    *(f"llama-wide/gguf/{kind}/auto" for kind in BLOCK_SCALES),
    *(f"llama-wide/gguf/{kind}/none" for kind in ("F32", "F16", "BF16", "Q4_K")),
    *(f"llama-wide/gguf/{kind}/q8" for kind in ("F16", "Q4_0", "Q6_K")),
    "llama-wide/gguf/Q4_K+Q6_K+Q5_0+F16+Q8_0/auto",
    "llama/gguf/Q4_0+Q8_0/q4",
]


def load_case(case, folder):
    name, file, kinds, quant, *context = case.split("/")
    if kinds == "Q3_K":
        quant = "q8"  # what "auto" meant for this type in the release
    if file == "gguf":
        source = write_gguf(folder, name, kinds.split("+"))
    else:
        source = write_folder(folder, name, kinds)
    return forerun.load(
        source, quant=quant, backend="native", context=int(context[0]) if context else None
    )


def digest(*arrays):
    assert all(np.isfinite(array).all() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def hashes(model):
    """Of a text's logits, and of the tokens and logprobs of two turns that check drafts."""
    logits = model.logits(IDS[: model.info.context])
    settings = {"seed": 7, "max_tokens": 32, "ignore_eos": True, "logprobs": 3}
    settings |= {"speculate": "lookahead", "top_k": 40, "top_p": 0.95}
    prompt = IDS[-min(240, model.info.context - 80) :]  # the answer crosses position 256
    first = model.generate(prompt, temperature=0.8, repetition_penalty=1.1, **settings)
    # With so few tokens to choose from, guesses come true.
    few = dict.fromkeys((70, 80, 90), 60)
    second = model.generate(prompt + first.tokens + IDS[:5], logit_bias=few, **settings)
    assert first.stats.drafted_tokens + second.stats.drafted_tokens > 0
    entries = first.logprobs + second.logprobs
    return {
        "logits": digest(logits),
        "tokens": digest(np.array(first.tokens + second.tokens, "<i8")),
        "logprobs": digest(
            np.array([entry.logprob for entry in entries], "<f8"),
            np.array([entry.top for entry in entries], "<f8"),
        ),
    }


def record(isa):
    os.environ["FORERUN_ISA"] = isa
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FORERUN_CACHE"] = str(Path(folder, "cache"))
            with load_case(case, Path(folder)) as model:
                yield f'  "{case}": {json.dumps(hashes(model))}'


if __name__ == "__main__":
    parts = (f' "{isa}": {{\n' + ",\n".join(record(isa)) + "\n }" for isa in ("avx2", "portable"))
    print("{\n" + ",\n".join(parts) + "\n}")
