"""Files from llama.cpp's own converter and quantiser, beside llama.cpp itself."""

import numpy as np
import pytest
from support.oracle import PROSE, mean_kl, reference_logits
from support.tiny import user

import forerun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_as_close_to_the_float_model_as_llama_cpp(kind, smollm2, smollm2_reference):
    import llama_cpp

    from benchmarks.ggufs import gguf_file

    path, ids = gguf_file("135M", kind), smollm2.tokenizer.encode(PROSE)
    peer = llama_cpp.Llama(
        str(path), logits_all=True, n_threads=2, n_threads_batch=2, verbose=False
    )
    peer.eval(ids)
    expected = reference_logits(smollm2_reference, ids)
    theirs = mean_kl(expected, np.array(peer.scores[: len(ids)]))
    with forerun.load(path, quant="none" if kind == "F16" else "auto") as model:
        # Both round activations, each in its own way, which moves the figure by a few percent.
        assert mean_kl(expected, model.logits(ids)) < 1.1 * theirs + 1e-5
        assert model.info.notes == []
        for text in (PROSE, "  12 +   3½ ≠ 😀\t\r\n\n  don't <|im_end|> 你好"):
            assert model.tokenizer.encode(text) == smollm2.tokenizer.encode(text)
            assert model.tokenizer.encode_chat(user(text)) == smollm2.tokenizer.encode_chat(
                user(text)
            )
