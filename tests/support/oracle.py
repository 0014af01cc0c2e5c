"""What the answers should be, by transformers and plain NumPy."""

import numpy as np
import torch
from scipy.special import log_softmax, softmax

PROSE = (
    "The river had been rising for three days when the miller decided to move the grain. His "
    "daughter counted 214 sacks, and between them they carried all but the last dozen up to the "
    "loft before dark. By morning the water stood at the second step. Nobody in the village could "
    "remember a higher flood, although the church records mention one in 1887 that carried away "
    "the old wooden bridge. A week later the fields were green again, and the miller, who disliked "
    "being thanked, had quietly lent flour to every family on the lower street.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


def reference_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double().numpy()


def row_kls(reference, logits):
    expected, got = (log_softmax(np.asarray(x, np.float64), axis=-1) for x in (reference, logits))
    return (np.exp(expected) * (expected - got)).sum(-1)


def mean_kl(reference, logits):
    return float(row_kls(reference, logits).mean())


def assert_mostly_close(reference, logits, usual=2e-5):
    """Keys rounded to 16 bits now and then tip a row to another expert or block of keys."""
    kls = row_kls(reference, logits)
    assert np.median(kls) < usual and np.quantile(kls, 0.9) < 30 * usual, np.sort(kls)[::-15]


def penalised(
    logits,
    prompt,
    output,
    repetition_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    logit_bias=None,
):
    logits = np.array(logits, np.float64)
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(output):
        logits[token] -= frequency_penalty * output.count(token) + presence_penalty
    return logits


def distribution(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Each token's chance after the filters, for logits without ties."""
    chances = softmax(np.asarray(logits, np.float64) / temperature)
    order = np.argsort(-np.asarray(logits))
    chances[order[top_k or len(order) :]] = 0
    chances /= chances.sum()
    before = np.cumsum(chances[order]) - chances[order]
    if top_p < 1:
        chances[order[1:][before[1:] >= top_p]] = 0
    chances[chances < min_p * chances.max()] = 0
    return chances / chances.sum()


def gumbel_noise(stream, position, count):
    """The rule in docs/architecture.md, in Python's own integers."""
    key = (stream + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    key ^= key >> 31

    def scramble(x):
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    hashes = scramble(scramble(np.arange(count, dtype=np.int64) ^ key % 2**32) ^ key >> 32)
    return -np.log(-np.log(((hashes >> 9) + 0.5) / 2**23))


def greedy_loop(model, prompt, count, **penalties):
    output = []
    for _ in range(count):
        logits = reference_logits(model, prompt + output)[-1]
        output.append(int(penalised(logits, prompt, output, **penalties).argmax()))
    return output
