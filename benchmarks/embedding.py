"""all-MiniLM-L6-v2 on texts of mixed length, beside llama.cpp and ONNX Runtime.

Each peer is first tried in several settings, and runs in its fastest.
"""

import contextlib
import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import forerun
from benchmarks import llama_server
from benchmarks.ggufs import converted
from benchmarks.measure import Plan, alternate, median_ratio, seconds, table_head, table_row

MODEL, _AS_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
Embed = Callable[[Sequence[str]], np.ndarray]


def mixed_texts(count: int = 256) -> list[str]:
    """Passages of the licence, of 4 to 180 words: each doubling of the length is as common."""
    words, rng = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)
    lengths = [round(4 * 45 ** rng.random()) for _ in range(count)]
    return [" ".join(words[(at := rng.randrange(len(words) - n)) : at + n]) for n in lengths]


def run(plan: Plan) -> None:
    texts = mixed_texts()
    with contextlib.ExitStack() as stack:
        load = functools.partial(forerun.load, threads=plan.threads)
        ours = stack.enter_context(load(MODEL))
        exact = stack.enter_context(load(MODEL, quant="none"))
        sides: dict[str, Embed] = {
            "Forerun, q8": ours.embed,
            "Forerun, the Q8_0 file": stack.enter_context(load(converted(MODEL, "Q8_0"))).embed,
            "Forerun, float32": exact.embed,
        }
        sides |= stack.enter_context(_llama_cpp(plan.threads, texts))
        for kind, file in ("float32", "model.onnx"), ("int8", "model_quantized.onnx"):
            sides |= _onnx_runtime(kind, file, plan.threads, texts)
        expected = exact.embed(texts)
        cosines = {name: (embed(texts) * expected).sum(1).min() for name, embed in sides.items()}
        timed = {name: functools.partial(_rate, embed, texts) for name, embed in sides.items()}
        figures = alternate(timed, 2 * plan.rounds + 1)
        tokens = sum(len(ours.tokenizer.encode(text)) for text in texts)
    title = f"Embedding {len(texts)} texts of {tokens} tokens in all"
    table_head(title, "Runner", "Texts/s", "Forerun's q8, times that", "Lowest cosine")
    for name, rates in figures.items():
        ratio = median_ratio(figures["Forerun, q8"], rates)
        table_row(name, f"{statistics.median(rates):.0f}", f"{ratio:.2f}", f"{cosines[name]:.4f}")


def _rate(embed: Embed, texts: Sequence[str]) -> float:
    return len(texts) / seconds(lambda: embed(texts))


def _best_rate(embed: Embed, texts: Sequence[str]) -> float:
    return max(_rate(embed, texts) for _ in range(2))


@contextlib.contextmanager
def _llama_cpp(threads: int, texts: Sequence[str]) -> Iterator[dict[str, Embed]]:
    @contextlib.contextmanager
    def serving(kind: str, slots: int, rows: int, flash: str) -> Iterator[Embed]:
        flags = f"--embeddings -np {slots} -c {256 * slots} -b {rows} -ub {rows} -fa {flash}"
        with llama_server.running(converted(MODEL, kind), threads, *flags.split()) as client:

            def embed(texts: Sequence[str]) -> np.ndarray:
                answer = client.post("/v1/embeddings", json={"input": texts}).raise_for_status()
                return np.array([item["embedding"] for item in answer.json()["data"]])

            yield embed

    def rate(setting: tuple[str, int, int, str]) -> float:
        with serving(*setting) as embed:
            return _best_rate(embed, texts[:64])

    best = max(itertools.product(("Q8_0", "F16"), (1, 4, 16), (256,), ("on", "off")), key=rate)
    with serving(*best) as embed:
        yield {"llama.cpp, {}, {} slots, {} rows, flash attention {}".format(*best): embed}


def _onnx_runtime(kind: str, file: str, threads: int, texts: Sequence[str]) -> dict[str, Embed]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(_AS_ONNX, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(size: int, texts: Sequence[str]) -> np.ndarray:
        """Sorted by length, as sentence-transformers does, so that there is little padding."""
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts))]
        order, vectors = np.argsort([len(each) for each in ids]), np.empty((len(ids), 384))
        for first in range(0, len(ids), size):
            chosen = order[first : first + size]
            tokens = np.zeros((len(chosen), len(ids[chosen[-1]])), np.int64)
            for row, number in zip(tokens, chosen, strict=True):
                row[: len(ids[number])] = ids[number]
            mask = (tokens > 0).astype(np.int64)
            feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
            vectors[chosen] = session.run(None, feed)[0].sum(1, where=mask[..., None] > 0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    size = max((1, 4, 8, 32), key=lambda n: _best_rate(functools.partial(embed, n), texts))
    return {f"ONNX Runtime, {kind}, batches of {size}": functools.partial(embed, size)}
