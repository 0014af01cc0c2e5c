"""llama-cpp-python, driven as lightly as its API allows."""

import time
from pathlib import Path

import llama_cpp
import numpy as np

_SHORT = 100  # tokens


class Peer:
    def __init__(
        self, path: Path, threads: int, context: int, flash: bool, **extra: object
    ) -> None:
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
            **extra,
        )
        self._held: list[int] = []

    def prefill(self, prompt: list[int]) -> float:
        """Tokens a second."""
        self.llama.reset()
        began = time.perf_counter()
        self.llama.eval(prompt)
        self._best_token()
        self._held = prompt
        return len(prompt) / (time.perf_counter() - began)

    def decode(self, prompt: list[int], count: int) -> float:
        """Tokens a second. The choice is a bare argmax, cheaper than the package's own sampler."""
        if self._held != prompt or len(prompt) <= _SHORT:  # a recurrent state cannot go back
            self.prefill(prompt)
        self.llama.n_tokens = len(prompt)  # eval() drops whatever the cache has beyond this
        token, began = prompt[-1], time.perf_counter()
        for _ in range(count):
            self.llama.eval([token])
            token = self._best_token()
        return count / (time.perf_counter() - began)

    def _best_token(self) -> int:
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self.llama.n_vocab(),)).argmax())
