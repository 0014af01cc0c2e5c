"""Opens the torch backend on a device. On a GPU, it has to pass a trial first."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun._backends.torch import device as devices
from forerun._backends.torch.backend import OVERFLOW, SMALLER, TorchBackend, require_blocks
from forerun._backends.torch.planning import DevicePlan, least_cache, plan_device
from forerun._backends.torch.trial import LONG_TOKENS, NotFinite, check_excerpt, check_whole
from forerun._errors import ForerunError, ModelError, OutOfMemory, SettingError
from forerun._formats.files import shown_bytes
from forerun._formats.handles import Touched
from forerun._machine import usable_cores
from forerun._models.excerpt import excerpt
from forerun._models.network import Network
from forerun._settings.options import LoadOptions, torch_only

_WORTH_OFFERING = 1024  # tokens of context


class Tokens(NamedTuple):
    """How long a sequence the cache is to hold."""

    wanted: int
    required: int = 0  # if set, a device that has room for fewer is refused


class Opener:
    """For a model and its draft model. Whatever a GPU raises becomes one of our errors."""

    def __init__(
        self,
        name: str,
        networks: Sequence[Network],
        options: LoadOptions,
        tokens: Tokens,
        alone: bool = False,
    ) -> None:
        """With `alone`, it plans as if this process had no other model on the device."""
        self.name, self._networks, self._options, self._tokens = name, networks, options, tokens
        for network in networks:
            require_blocks(network)
        try:
            device = self._new_device()
            if name != "cpu":
                device.probe()
            self._free = device.free_memory() + alone * device.held_memory()
        except Exception as error:
            raise self._explained(error) from None
        self._plan_in(device.default_dtype if options.dtype == "auto" else options.dtype)

    @property
    def shortage(self) -> OutOfMemory | None:
        """Of room for the weights alone."""
        if (size := self.plan.weight_bytes) <= self.plan.free:
            return None
        return OutOfMemory(
            f"the weights take {shown_bytes(size)}, but the free {self.name} memory is "
            f"{shown_bytes(self.plan.free)}; {SMALLER}"
        )

    def open(self, text: Callable[[], list[int]]) -> list[TorchBackend]:
        """`text` gives the tokens of a usual prompt. A failure leaves nothing on a GPU."""
        if self.name == "cpu":
            return self._open(None)
        outcome = self._attempt(text)
        if self._may_widen and isinstance(outcome, ForerunError):
            if isinstance(outcome, OutOfMemory | Touched):
                raise outcome
            why = f"this GPU has no bfloat16, and in float16 {str(outcome).partition('; ')[0]}"
            try:
                self._plan_in("float32")
            except ForerunError as error:
                raise type(error)(f"{why}; in float32 {error}") from None
            self.plan.parts[0].capabilities.notes.append(f"it runs in float32, since {why}")
            outcome = self._attempt(text)
            if isinstance(outcome, OutOfMemory):
                raise OutOfMemory(f"{why}; in float32, {outcome}")
        if isinstance(outcome, ForerunError):
            raise outcome
        return outcome

    @property
    def _may_widen(self) -> bool:
        return self._dtype == "float16" and self._options.dtype == "auto"

    def _plan_in(self, dtype: str) -> None:
        self._dtype, (wanted, required) = dtype, self._tokens
        try:
            device, options = self._new_device(), self._options
            self.plan = plan_device(self._networks, options, device, dtype, self._free, wanted)
        except Exception as error:
            raise self._explained(error) from None
        if required and self.plan.tokens < required:
            raise OutOfMemory(self._too_little_room(self.plan))
        # With a torch option, the CPU would only do the same more slowly.
        if required and self.plan.parts[0].weights.mostly_widened and not torch_only(options):
            raise ModelError(
                "PyTorch has no kernels there for these quantised weights, and widening them for "
                'each token is slow; quant="none" widens them once, if there is room'
            )

    def _too_little_room(self, plan: DevicePlan) -> str:
        network, wanted = self._networks[0], self._tokens.wanted
        if plan.needed <= plan.free:
            return f"cache_bytes holds only {plan.tokens} tokens there, and {wanted} on the CPU"
        extras = ["draft head"] * bool(network.draft_head) + ["draft model"] * len(plan.parts[1:])
        subject = f"the model with its {' and '.join(extras)}" if extras else "the model"
        problem = (
            f"{subject} needs {shown_bytes(plan.needed)} there "
            f"({shown_bytes(plan.weight_bytes)} of weights, a cache for {wanted} tokens and "
            f"working memory), but {shown_bytes(plan.free)} is free"
        )
        if self._options.cache_bytes:
            return problem + "; lower cache_bytes to use it" * (plan.weight_bytes < plan.free)
        if plan.tokens >= min(_WORTH_OFFERING, wanted // 2) > 0:
            return f"{problem}; give context={plan.tokens} or less to use it"
        return problem

    def _attempt(self, text: Callable[[], list[int]]) -> list[TorchBackend] | ForerunError:
        try:
            return self._open(text)
        except Exception as error:
            failure = self._explained(error)  # a new error: the old one's frames hold tensors
        devices.release_memory(self.name)
        return failure

    def _open(self, text: Callable[[], list[int]] | None) -> list[TorchBackend]:
        if shortage := self.shortage:
            raise shortage
        for network in self._networks if text else ():
            self._try_excerpt(excerpt(network))
        backends = []
        for part in self.plan.parts:
            backends.append(TorchBackend(part, self._options, self._new_device()))
            if text:
                check_whole(backends[-1], part.network, text(), headroom=self._may_widen)
        return backends

    def _try_excerpt(self, network: Network) -> None:
        # Rounding to 4 bits changes logits as much as a fault would.
        quant = "q8" if self._options.quant == "q4" else self._options.quant
        device, options = self._new_device(), LoadOptions(quant=quant, max_batch=1)
        (part,) = plan_device([network], options, device, self._dtype, self._free, 0).parts
        cache = least_cache(network, part.dtype, LONG_TOKENS + 2)
        part = part._replace(capabilities=dataclasses.replace(part.capabilities, cache=cache))
        check_excerpt(TorchBackend(part, options, device), network)

    def _new_device(self) -> devices.Device:
        """Each backend has its own, which holds its captured graphs."""
        return devices.open_device(self.name, self._options.threads or usable_cores())

    def _explained(self, error: Exception) -> ForerunError:
        if isinstance(error, NotFinite):
            if self._dtype == "float16":
                return SettingError(f"{error}; {OVERFLOW}")
            return ModelError(f"{error}; update PyTorch, or download the model again")
        if isinstance(error, ForerunError):
            return type(error)(str(error))
        if isinstance(error, MemoryError):
            return OutOfMemory(f"out of main memory while loading the weights; {SMALLER}")
        if self.name == "cpu":  # then it is no device's fault
            raise error
        return ModelError(devices.why_failed(error))
