"""Opens the backend that the options ask for. `auto` takes a GPU only if that loses nothing."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from forerun._backends.budget import WORKING_BYTES
from forerun._backends.native.backend import NativeBackend, plan_capabilities
from forerun._backends.native.calibration import CalibrationPrompts
from forerun._backends.native.threads import start_threads
from forerun._backends.protocol import Backend
from forerun._errors import ForerunError, OutOfMemory, SettingError
from forerun._formats.handles import Touched
from forerun._machine import usable_memory
from forerun._models.network import Network
from forerun._settings.options import LoadOptions, native_only, torch_only
from forerun._system import has_apple_gpu, has_nvidia_driver

if TYPE_CHECKING:
    from forerun._backends.torch.opening import Opener, Tokens

_GPUS = {"cuda": "NVIDIA", "mps": "Apple"}
_INSTALL = 'install it with `pip install "forerun[torch]"`'
_USEFUL_TOKENS = 2048  # enough on a GPU, if the model does not fit main memory at all


class Choice(NamedTuple):
    torch: "Opener | None"  # None for the native backend
    notes: list[str]


def open_backends(
    networks: Sequence[Network],
    options: LoadOptions,
    prompts: CalibrationPrompts,
    before_native: Callable[[list[str]], None] | None = None,
) -> list[Backend]:
    """One for each network: a model and its draft model take turns on the same threads.

    `before_native` gets the notes on the choice, and may raise.
    """
    opener, notes = choose_backend(networks, options)
    backends: list[Backend] = []
    while opener and not backends:
        try:
            backends += opener.open(lambda: max(prompts(), key=len, default=[]))
        except ForerunError as error:
            opener, notes = _after_failure(error, opener.name, networks, options)
    if not backends:
        if before_native:
            before_native(notes)
        team = start_threads(options.threads)
        native = [NativeBackend(network, options, team, prompts) for network in networks]
        notes += [note for backend in native for note in backend.packing_notes]
        backends += native
    backends[0].capabilities.notes.extend(notes)
    return backends


def choose_backend(
    networks: Sequence[Network], options: LoadOptions, *, alone: bool = False
) -> Choice:
    """As far as headers can tell: only a load runs the trial.

    With `alone`, the choice is made as if this process had no other model on the GPU.
    """
    device, notes = choose_device(options, networks[0])
    if not device:
        return Choice(None, notes)
    from forerun._backends.torch.opening import Opener

    try:
        tokens = _tokens_for(device, networks, options)
        return Choice(Opener(device, networks, options, tokens, alone), notes)
    except ForerunError as error:
        return _after_failure(error, device, networks, options)


def _after_failure(
    error: ForerunError, device: str, networks: Sequence[Network], options: LoadOptions
) -> Choice:
    """The CPU, unless this device was asked for."""
    if device == "cpu" or isinstance(error, Touched):
        raise error
    if options.device != "auto":
        if isinstance(error, OutOfMemory):  # which gets a more exact remedy
            raise error
        raise type(error)(_refusal(device, str(error))) from None
    on_cpu = choose_backend(networks, dataclasses.replace(options, device="cpu"))
    return Choice(on_cpu.torch, unused_gpu(device, str(error)))


def _tokens_for(device: str, networks: Sequence[Network], options: LoadOptions) -> "Tokens":
    """A GPU should take as long a prompt as the native backend would."""
    from forerun._backends.torch.opening import Tokens

    if device == "cpu":
        return Tokens(0)
    memory = usable_memory()
    native = [plan_capabilities(network, options, memory) for network in networks]
    required = wanted = min(networks[0].context, native[0].cache.tokens)
    if options.cache_bytes and torch_only(options):  # then it holds no more on the CPU
        required = 1
    elif WORKING_BYTES + sum(each.weight_bytes for each in native) > memory and not options.context:
        required = min(wanted, _USEFUL_TOKENS)
    return Tokens(wanted, required if options.device == "auto" else 0)


def choose_device(
    options: LoadOptions, network: Network | None = None
) -> tuple[str | None, list[str]]:
    """The torch backend's device (None for the native backend), and notes on that choice.

    It goes by what is installed and asked for. Whether the model fits is not looked at.
    """
    if options.backend == "native" or (options.device == "cpu" and not torch_only(options)):
        return None, []
    device = visible_accelerator() if options.device == "auto" else options.device
    if asked := torch_only(options):
        if network and network.adapters:  # the model's own: the option has been looked at
            raise SettingError(
                f"this model has a LoRA adapter, which runs only on the native backend, but "
                f"{asked[0]} asks for the torch backend; leave that out"
            )
        if missing := _why_no_torch():
            raise SettingError(f"{asked[0]} needs the torch backend, but {missing}")
        from forerun._backends.torch.device import why_absent

        if options.device == "auto":  # PyTorch may know of GPUs that we do not look for
            found = next(name for name in (*_GPUS, "cpu") if not why_absent(name))
            absent = device and why_absent(device)
            return found, unused_gpu(device, absent) if absent else []
        if absent := why_absent(options.device):
            raise SettingError(_refusal(options.device, absent))
        return device, []
    if device and (obstacle := _obstacle(device, options, network)):
        return None, unused_gpu(device, obstacle)
    return device, []


def visible_accelerator() -> str | None:
    """Found without importing torch, which takes seconds."""
    if has_apple_gpu():
        return "mps"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return "cuda" if not hidden and has_nvidia_driver() else None


def unused_gpu(device: str | None, why: str) -> list[str]:
    """A note, or none: most Macs have no PyTorch, and do well without it."""
    if not device or (device == "mps" and not importlib.util.find_spec("torch")):
        return []
    return [f"the {_GPUS[device]} GPU is not used: {why}"]


def _refusal(device: str, why: str) -> str:
    return f'device="{device}" cannot be used: {why}, or choose device="cpu"'


def _obstacle(device: str, options: LoadOptions, network: Network | None) -> str | None:
    if native := native_only(options):
        if native == [f'quant="{options.quant}"']:
            return f'{native[0]} is more accurate natively; add device="{device}" to use it'
        names = " and ".join(option.partition("=")[0] for option in native)
        return f"only the native backend runs {' and '.join(native)}; leave {names} out to use it"
    if network and network.adapters:
        return "only the native backend runs a LoRA adapter"
    if network and network.vision:
        return 'only the native backend sees pictures; give mmproj="none" to use it for text'
    if missing := _why_no_torch():
        return missing
    from forerun._backends.torch.device import why_absent

    return why_absent(device)


def _why_no_torch() -> str | None:
    try:
        for name in "torch", "forerun._backends.torch.opening":  # an old PyTorch fails the second
            importlib.import_module(name)
    except Exception as error:  # a broken install can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return f"PyTorch is not installed; {_INSTALL}"
        return f"PyTorch cannot be imported ({' '.join(str(error).split())}); {_INSTALL} again"
    return None
