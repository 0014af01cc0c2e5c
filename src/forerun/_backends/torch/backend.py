"""Queues steps on a PyTorch device, and reads any number of them back in one transfer."""

import functools
from collections.abc import Sequence

import torch

from forerun._backends.budget import divided_layout, shared_layout, smaller_cache, state_notes
from forerun._backends.protocol import (
    Capabilities,
    Guesses,
    HeadRow,
    Interrupted,
    Outcome,
    Sampler,
    Sampling,
    Span,
)
from forerun._backends.torch.cache import KvCache, page_bytes
from forerun._backends.torch.device import Device
from forerun._backends.torch.heads import TensorHead
from forerun._backends.torch.layout import PAGE_TOKENS, plan_passes
from forerun._backends.torch.ops import Transformer
from forerun._backends.torch.readback import Readback, download_together
from forerun._backends.torch.runner import Runner
from forerun._backends.torch.sampler import TensorSampler
from forerun._backends.torch.slots import Slots, SlotSampler, sampler_of
from forerun._backends.torch.states import States
from forerun._backends.torch.tables import Tables, needs_host
from forerun._backends.torch.weights import (
    FORMATS,
    conversion_notes,
    held_bytes,
    held_types,
    load_weights,
    weight_formats,
)
from forerun._errors import OutOfMemory
from forerun._formats.files import shown_bytes
from forerun._models.network import Network
from forerun._settings.options import LoadOptions

BLOCKS = (
    *("attention", "mlp", "experts", "mlp_and_experts", "delta_rule", "short_conv"),
    *("per_layer_embedding", "per_layer_input", "layer_scale"),
    *("streams", "hyper_connection", "ngram_embedding"),
)
_ACCUMULATE_TOKENS = 8  # on an accelerator
_CHEAP_ROWS = 128  # on an accelerator, this many padding rows cost less than another pass
_SMALLER = "use a smaller model"  # `load` adds the native backend, if the model fits there

Ticket = list[tuple[list[int], Readback]]  # for each pass: its spans' indexes, and its results


def choose_dtype(options: LoadOptions, device: Device) -> torch.dtype:
    name = device.default_dtype if options.dtype == "auto" else options.dtype
    return {str(dtype): dtype for dtype in FORMATS}[f"torch.{name}"]


def plan_capabilities(
    network: Network, options: LoadOptions, device: Device, free: int
) -> Capabilities:
    """The backend's capabilities on a device with `free` bytes free. No weight is read."""
    network.require_blocks(BLOCKS, "the torch backend", 'try backend="native"')
    dtype = choose_dtype(options, device)
    types = held_types(network, dtype)
    head, own = network.draft_head, {w: types[w] for w in network.weights if w in types}
    weight_bytes, notes = held_bytes(types), conversion_notes(own)
    runs_ahead = device.asynchronous and not needs_host(network)
    if device.asynchronous and not runs_ahead:
        notes.append(
            "this model's tables are looked up on the host, so each step waits for the token "
            "before it, whatever accumulate_tokens is"
        )
    sizes = [page_bytes(group, dtype) for group in network.cache_groups]
    cache = shared_layout(network, options, PAGE_TOKENS, sizes, free - weight_bytes)
    return Capabilities(
        name="torch",
        device=device.place.type,
        instruction_set=None,
        threads=device.threads,
        reproducible=False,
        weight_formats=weight_formats(own),
        weight_bytes=weight_bytes,
        notes=notes + state_notes(cache, options),
        cache=divided_layout(cache, network.context),
        most_sequences=options.most_sequences,
        accumulate_tokens=_ACCUMULATE_TOKENS if runs_ahead else 1,
        draft_head=head.source if head else None,
        short_list=frozenset(head.short_list if head else ()),
    )


class TorchBackend:
    def __init__(self, network: Network, options: LoadOptions, device: Device) -> None:
        self._device, self._interrupted = device, False
        dtype, free = choose_dtype(options, device), device.free_memory()
        capabilities = self.capabilities = plan_capabilities(network, options, device, free)
        compiled = bool(options.compile or options.max_autotune)
        # Uncompiled on the CPU, padding a pass to a fixed shape would gain nothing.
        self._buckets = compiled or device.asynchronous
        self._running = functools.partial(
            device.working,
            "running the model",
            "lower prefill_chunk or cache_bytes, or run fewer requests at once",
        )

        if (size := capabilities.weight_bytes) > free:
            raise OutOfMemory(
                f"the weights take {shown_bytes(size)} in {FORMATS[dtype]}, but the free "
                f"{capabilities.device} memory is {shown_bytes(free)}; {_SMALLER}"
            )
        with device.working("loading the weights", _SMALLER):
            weights = load_weights(network, device.place, dtype, bool(options.progress))
        tables = Tables(network)

        reserving = f"reserving {shown_bytes(capabilities.cache.budget)} for the KV cache"
        with device.working(reserving, smaller_cache(options, capabilities.cache.budget)):
            groups = zip(network.cache_groups, capabilities.cache.groups, strict=True)
            self._caches = [KvCache(g, layout.pages, dtype, device.place) for g, layout in groups]
            self._states = States(network, capabilities.cache.states, device.place)
            slots = 1 + capabilities.most_sequences
            sampler = TensorSampler(network.config.vocab_size, slots).to(device.place)
            self._slots = Slots(device, sampler)
            model = Transformer(network, weights, self._caches, self._states, device)
            self._runner = Runner(device, model, sampler, tables)
            head = network.draft_head
            self._head = TensorHead(model, head, self._runner.last_states) if head else None
        if compiled:
            with self._running():
                self._runner.compile(options.max_autotune)

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        return SlotSampler(sampling, prompt)

    def copy_page(self, group: int, source: int, target: int) -> None:
        with self._running():
            self._caches[group].copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        with self._running():
            self._states.copy(source, target)

    def discard_page(self, group: int, page: int) -> None:
        """Each group has its own part of the budget, so none ever needs another's memory."""

    def submit(self, spans: list[Span]) -> Ticket:
        self._give_up_if_interrupted()
        samplers = list(filter(None, map(sampler_of, spans)))
        cheap_rows = _CHEAP_ROWS if self._device.asynchronous else 0
        ticket: Ticket = []
        with self._running():
            self._slots.seat(samplers)
            for shape, places in plan_passes(spans, self._buckets, cheap_rows):
                members = [spans[place] for place in places]
                # Once a pass has sampled, the step can no longer be taken back.
                check = None if ticket else self._give_up_if_interrupted
                results = self._runner.run(members, shape, check)
                ticket.append((places, Readback(self._device, members, results)))
        for sampler in samplers:
            sampler.unread += 1
        return ticket

    def read(self, tickets: list[Ticket]) -> list[list[Outcome]]:
        tensors = [t for ticket in tickets for _, readback in ticket for t in readback.tensors]
        with self._running():
            arrays = iter(list(download_together(self._device, tensors)))
        steps = []
        for ticket in tickets:
            outcomes: dict[int, Outcome] = {}
            for places, readback in ticket:
                outcomes.update(zip(places, readback.outcomes(arrays), strict=True))
            steps.append([outcomes[place] for place in range(len(outcomes))])
        return steps

    def guess(self, rows: list[HeadRow], count: int) -> list[Guesses]:
        assert self._head
        with self._running():
            return self._head.guess(rows, count)

    def set_interrupted(self, interrupted: bool) -> None:
        self._interrupted = interrupted

    def _give_up_if_interrupted(self) -> None:
        if self._interrupted:
            raise Interrupted
