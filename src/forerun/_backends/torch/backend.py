"""Queues steps on a PyTorch device, and reads any number of them back in one transfer."""

import functools
from collections.abc import Sequence

import torch

from forerun._backends.budget import smaller_cache
from forerun._backends.protocol import (
    Guesses,
    HeadRow,
    Interrupted,
    Outcome,
    Sampler,
    Sampling,
    Span,
)
from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.device import Device
from forerun._backends.torch.heads import TensorHead
from forerun._backends.torch.layout import plan_passes
from forerun._backends.torch.ops import Transformer
from forerun._backends.torch.planning import NetworkPlan
from forerun._backends.torch.readback import Readback, download_together
from forerun._backends.torch.runner import Runner
from forerun._backends.torch.sampler import TensorSampler
from forerun._backends.torch.slots import Slots, SlotSampler, sampler_of
from forerun._backends.torch.states import States
from forerun._backends.torch.tables import Tables
from forerun._backends.torch.weights import place_weights
from forerun._formats.files import shown_bytes
from forerun._models.network import Network
from forerun._settings.options import LoadOptions

BLOCKS = (
    *("attention", "mlp", "experts", "mlp_and_experts", "delta_rule", "short_conv"),
    *("per_layer_embedding", "per_layer_input", "layer_scale"),
    *("streams", "hyper_connection", "ngram_embedding"),
)
_CHEAP_ROWS = 128  # on an accelerator, this many padding rows cost less than another pass
SMALLER = "use a smaller model"  # `load` adds the native backend, if the model fits there
OVERFLOW = 'this model\'s values are too large for float16, so use dtype="bfloat16" or "float32"'

Ticket = list[tuple[list[int], Readback]]  # for each pass: its spans' indexes, and its results


def require_blocks(network: Network) -> None:
    network.require_blocks(BLOCKS, "the torch backend", 'try backend="native"')


class TorchBackend:
    def __init__(self, plan: NetworkPlan, options: LoadOptions, device: Device) -> None:
        network, dtype, capabilities = plan.network, plan.dtype, plan.capabilities
        self._device, self._interrupted, self.capabilities = device, False, capabilities
        self._may_overflow = dtype == torch.float16
        compiled = bool(options.compile or options.max_autotune)
        # Uncompiled on the CPU, padding a pass to a fixed shape would gain nothing.
        self._buckets = compiled or device.asynchronous
        self._running = functools.partial(
            device.working,
            "running the model",
            "lower prefill_chunk or cache_bytes, or run fewer requests at once",
        )

        with device.working("loading the weights", SMALLER):
            weights = place_weights(plan.weights, bool(options.progress))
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
            for outcome in outcomes.values():
                if outcome.broken and self._may_overflow:
                    outcome.why_broken = f"the model gave no finite logit; {OVERFLOW}"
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
