"""Runs each step as one call into C++."""

import os
from collections.abc import Sequence

from forerun import _native
from forerun._backends.budget import page_budget
from forerun._backends.native.calibration import Calibration, CalibrationPrompts
from forerun._backends.native.recorder import Recorder
from forerun._backends.native.weights import (
    PackedWeights,
    choose_formats,
    conversion_notes,
    parameters_by_format,
    weight_bytes,
)
from forerun._backends.protocol import Capabilities, Interrupted, Outcome, Sampler, Sampling, Span
from forerun._errors import SettingError
from forerun._machine import usable_cores, usable_memory
from forerun._models.forward import forward
from forerun._models.network import Network
from forerun._settings.options import LoadOptions


def choose_instruction_set() -> str:
    supported = _native.instruction_sets()
    chosen = os.environ.get("FORERUN_ISA") or supported[0]
    if chosen not in supported:
        raise SettingError(
            f"FORERUN_ISA is {chosen!r}, but this processor runs only {', '.join(supported)}; "
            "choose one of those or unset it"
        )
    return chosen


def start_threads(threads: int | None) -> _native.Pool:
    try:
        return _native.Pool(threads or usable_cores())
    except RuntimeError as error:
        raise SettingError(f"cannot start {threads} threads ({error}); ask for fewer") from None


def read_bandwidth(threads: int | None) -> float:
    """Bytes a second that this many threads read from memory."""
    size = min(512 << 20, usable_memory() // 8)
    return _native.read_bandwidth(choose_instruction_set(), start_threads(threads), size)


def pack_weights(
    network: Network,
    options: LoadOptions,
    pool: _native.Pool,
    calibration_prompts: CalibrationPrompts,
) -> PackedWeights:
    progress = bool(options.progress)
    calibration = Calibration(
        network, calibration_prompts, choose_instruction_set(), pool, progress
    )
    return PackedWeights(network, options.quant, pool, progress, calibration)


def plan_capabilities(network: Network, options: LoadOptions, memory: int) -> Capabilities:
    """What a backend comes to on a machine with this much memory. No weight is read."""
    a, formats = network.architecture, choose_formats(network, options.quant)
    page_bytes = _native.KvCache.page_bytes(a.layers, a.kv_heads, a.head_dim)
    return Capabilities(
        name="native",
        device="cpu",
        instruction_set=choose_instruction_set(),
        threads=options.threads or usable_cores(),
        reproducible=True,
        weight_formats=parameters_by_format(formats),
        weight_bytes=weight_bytes(network, options.quant),
        notes=conversion_notes(formats),
        page_tokens=_native.PAGE_TOKENS,
        page_bytes=page_bytes,
        pages=page_budget(options, a.context, _native.PAGE_TOKENS, page_bytes, memory),
        most_sequences=options.most_sequences,
        accumulate_tokens=1,
    )


class NativeBackend:
    """Steps run inside `submit`, so a ticket is simply the step's outcomes."""

    def __init__(
        self,
        network: Network,
        options: LoadOptions,
        pool: _native.Pool,
        calibration_prompts: CalibrationPrompts,
    ) -> None:
        a, capabilities = network.architecture, plan_capabilities(network, options, usable_memory())
        self.capabilities, self._vocab_size = capabilities, a.vocab_size
        try:
            self._cache = _native.KvCache(a.layers, a.kv_heads, a.head_dim, capabilities.pages)
        except MemoryError:
            raise SettingError(
                f"cannot reserve {capabilities.pages * capabilities.page_bytes:,} bytes for the KV cache; "
                "lower cache_bytes or context"
            ) from None
        weights = pack_weights(network, options, pool, calibration_prompts)
        self._plan = _native.Plan(choose_instruction_set(), pool, self._cache)
        self._plan.finish(forward(Recorder(self._plan, weights), network).tensor)

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        return _native.Sampler(self._vocab_size, sampling, prompt)

    def copy_page(self, source: int, target: int) -> None:
        self._cache.copy_page(source, target)

    def submit(self, spans: list[Span]) -> list[Outcome]:
        results = self._plan.run(spans)
        if results is None:
            raise Interrupted
        outcomes = []
        for span, raw in zip(spans, results, strict=True):
            outcome = Outcome(
                raw.tokens, raw.logprobs, raw.lookahead_tokens, raw.sample_seconds, raw.broken
            )
            if span.read_rows and not span.targets:
                import numpy as np

                outcome.logits = np.empty((span.read_rows, self._vocab_size), np.float32)
                self._plan.copy_logits(raw.first_output, outcome.logits)
            outcomes.append(outcome)
        return outcomes

    def read(self, tickets: list[list[Outcome]]) -> list[list[Outcome]]:
        return tickets

    def set_interrupted(self, interrupted: bool) -> None:
        self._plan.set_interrupted(interrupted)
