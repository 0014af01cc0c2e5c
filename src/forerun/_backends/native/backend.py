"""Runs each step as one call into C++."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from forerun import _native
from forerun._backends.budget import shared_layout, smaller_cache, state_notes
from forerun._backends.native.calibration import Calibration, CalibrationPrompts
from forerun._backends.native.encoder import NativeRunner
from forerun._backends.native.heads import record_head
from forerun._backends.native.packing import conversion_notes
from forerun._backends.native.plans import new_caches, page_bytes, record_forward
from forerun._backends.native.threads import start_threads
from forerun._backends.native.weights import (
    PackedWeights,
    choose_formats,
    parameters_by_format,
    vision_formats,
    weight_bytes,
)
from forerun._backends.protocol import (
    Capabilities,
    Guesses,
    HeadRow,
    HiddenStates,
    Interrupted,
    Logits,
    Outcome,
    Sampler,
    Sampling,
    Span,
)
from forerun._errors import SettingError
from forerun._formats.packed import anonymous_memory
from forerun._machine import usable_cores, usable_memory
from forerun._models.adapter import sources_of
from forerun._models.network import Network
from forerun._models.vision.base import Vision
from forerun._native import RowSet
from forerun._settings.options import KvFormat, LoadOptions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCKS = (
    *("attention", "mlp", "experts", "mlp_and_experts", "short_conv", "delta_rule"),
    *("per_layer_embedding", "per_layer_input", "layer_scale"),
    *("streams", "hyper_connection", "ngram_embedding"),
)


def choose_instruction_set() -> str:
    supported = _native.instruction_sets()
    chosen = os.environ.get("FORERUN_ISA") or supported[0]
    if chosen not in supported:
        raise SettingError(
            f"FORERUN_ISA is {chosen!r}, but this processor runs only {', '.join(supported)}; "
            "choose one of those or unset it"
        )
    return chosen


def read_bandwidth(threads: int | None) -> float:
    """Bytes a second that this many threads read from memory."""
    size = min(512 << 20, usable_memory() // 8)
    return _native.read_bandwidth(choose_instruction_set(), start_threads(threads), size)


def pack_weights(
    network: Network, options: LoadOptions, team: _native.Team, prompts: CalibrationPrompts
) -> PackedWeights:
    progress = bool(options.progress)
    bare = dataclasses.replace(network, draft_head=None, vision=None, adapters=())
    calibration = Calibration(bare, prompts, choose_instruction_set(), team, progress)
    return PackedWeights(network, options.quant, team, progress, calibration)


def plan_capabilities(network: Network, options: LoadOptions, memory: int) -> Capabilities:
    """What the backend would be on a machine with this much memory. No weight is read."""
    network.require_blocks(BLOCKS, "the native backend", 'try backend="torch"')
    formats = choose_formats(network, options.quant)
    sizes = page_bytes(network.cache_groups, options.kv_cache)
    cache = shared_layout(network, options, _native.PAGE_TOKENS, sizes, memory)
    return Capabilities(
        name="native",
        device="cpu",
        instruction_set=choose_instruction_set(),
        threads=options.threads or usable_cores(),
        reproducible=True,
        weight_formats=parameters_by_format(formats),
        weight_bytes=weight_bytes(network, options.quant),
        weights_key=(
            *(file.version for file in network.files),
            *formats.values(),
            *(adapter.key for adapter in network.adapters),
        ),
        notes=conversion_notes(formats) + state_notes(cache, options),
        cache=cache,
        kv_cache=options.kv_cache,
        most_sequences=options.most_sequences,
        accumulate_tokens=1,
        draft_head=network.draft_head.source if network.draft_head else None,
        short_list=frozenset(network.draft_head.short_list if network.draft_head else ()),
        lora=sources_of(network.adapters),
    )


class NativeBackend:
    """Steps run inside `submit`, so a ticket is simply the step's outcomes."""

    def __init__(
        self,
        network: Network,
        options: LoadOptions,
        team: _native.Team,
        prompts: CalibrationPrompts,
    ) -> None:
        self.capabilities = plan_capabilities(network, options, usable_memory())
        self._config, layout = network.config, self.capabilities.cache
        try:
            pages = [group.pages for group in layout.groups]
            self._caches = new_caches(network.cache_groups, pages, options.kv_cache)
            size = layout.states * layout.state_bytes
            self._states = memoryview(anonymous_memory(size)) if size else None
        except (MemoryError, OSError):
            raise SettingError(
                f"cannot reserve {layout.budget:,} bytes for the KV cache; "
                + smaller_cache(options, layout.budget)
            ) from None
        weights = pack_weights(network, options, team, prompts)
        weights.add_head(network, options.quant, team, bool(options.progress))
        weights.add_adapters(network, team, bool(options.progress))
        self.vision: tuple[Vision, NativeRunner] | None = None
        if network.vision:
            formats = vision_formats(network, options.quant)
            weights.add(formats, "vision", network.files, team, bool(options.progress))
            own_team = start_threads(team.size, yields=True)
            # Beside 8-bit weights, 8-bit attention adds little error and saves a tenth of the time.
            kv_cache: KvFormat = "f16" if options.quant == "none" else "q8"
            runner = NativeRunner(weights, choose_instruction_set(), own_team, kv_cache)
            self.vision = network.vision, runner
        self.packing_notes = weights.notes
        if options.disk_cache_bytes:
            from forerun._backends.native.identity import cache_identity

            isa = choose_instruction_set()
            self.cache_identity = cache_identity(network, weights, isa, options.kv_cache)
            self._pages = [cache.memory() for cache in self._caches]
        self._tables = list(weights.tables.values())
        states = (
            self._states.cast("f", [layout.states, network.state_size]) if self._states else None
        )
        self._plan = _native.Plan(choose_instruction_set(), team, self._caches, states)
        record_forward(self._plan, network, weights)
        self._head = None
        if network.draft_head:
            plan = _native.Plan(choose_instruction_set(), team, self._caches)
            self._head = record_head(plan, network.draft_head, self._config.hidden_size, weights)

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        return _native.Sampler(self._config.vocab_size, sampling, prompt)

    def copy_page(self, group: int, source: int, target: int) -> None:
        self._caches[group].copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        self.state_view(target)[:] = self.state_view(source)

    def page_view(self, group: int, page: int) -> memoryview:
        size = self.capabilities.cache.groups[group].page_bytes
        self._caches[group].commit_page(page)
        return self._pages[group][page * size : (page + 1) * size]

    def state_view(self, slot: int) -> memoryview:
        assert self._states
        size = self.capabilities.cache.state_bytes
        return self._states[slot * size : (slot + 1) * size]

    def discard_page(self, group: int, page: int) -> None:
        self._caches[group].discard_page(page)

    def submit(self, spans: list[Span]) -> list[Outcome]:
        for table in self._tables:
            table.require_unchanged()
        results = self._plan.run(spans)
        if results is None:
            raise Interrupted
        return [self._outcome(span, raw) for span, raw in zip(spans, results, strict=True)]

    def read(self, tickets: list[list[Outcome]]) -> list[list[Outcome]]:
        return tickets

    def guess(self, rows: list[HeadRow], count: int) -> list[Guesses]:
        assert self._head
        return self._head.run(rows, count)

    def set_interrupted(self, interrupted: bool) -> None:
        self._plan.set_interrupted(interrupted)

    def _outcome(self, span: Span, raw: _native.Outcome) -> Outcome:
        want, config = span.want, self._config
        if isinstance(want, Logits):
            return Outcome(logits=self._rows(RowSet.logits, raw, want.rows, config.vocab_size))
        if isinstance(want, HiddenStates):
            states = self._rows(RowSet.hidden_states, raw, want.rows, config.hidden_size)
            return Outcome(hidden_states=states.mean(0, keepdims=True) if want.pooled else states)
        outcome = Outcome(
            raw.tokens, raw.logprobs, raw.lookahead_tokens, raw.sample_seconds, raw.broken
        )
        if span.sample and span.sample.hidden_states:
            outcome.hidden_states = self._sampled_states(raw.sampled_rows)
        return outcome

    def _sampled_states(self, rows: list[int]) -> "NDArray[np.float32]":
        import numpy as np

        states = np.empty((len(rows), self._config.hidden_size), np.float32)
        for row, state in zip(rows, states, strict=True):
            self._plan.copy_sampled_state(row, state)
        return states

    def _rows(self, of: RowSet, raw: _native.Outcome, *shape: int) -> "NDArray[np.float32]":
        import numpy as np

        rows = np.empty(shape, np.float32)
        self._plan.copy_results(of, raw.first_output, rows)
        return rows
