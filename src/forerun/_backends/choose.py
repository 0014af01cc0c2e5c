"""Opens the backend that the options ask for."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from forerun._backends.native.backend import NativeBackend
from forerun._backends.native.calibration import CalibrationPrompts
from forerun._backends.native.threads import start_threads
from forerun._backends.protocol import Backend
from forerun._errors import SettingError
from forerun._machine import usable_cores
from forerun._models.network import Network
from forerun._settings.options import LoadOptions, native_only, torch_only

_NVIDIA_NODES = "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"  # on Linux, and under WSL
_INSTALL = "install it with `pip install 'forerun[torch]'`"


def open_backends(
    networks: Sequence[Network], options: LoadOptions, prompts: CalibrationPrompts
) -> list[Backend]:
    """One for each network: a model and its draft model take turns on the same threads."""
    device, notes = choose_device(options)
    if device and networks[0].adapters:  # the model's own: the option has been looked at
        if asked := torch_only(options):
            raise SettingError(
                f"this model has a LoRA adapter, which runs only on the native backend, but "
                f"{asked[0]} asks for the torch backend; leave that out"
            )
        device, notes = None, ["the GPU is not used: only the native backend runs a LoRA adapter"]
    if device:
        from forerun._backends.torch.backend import TorchBackend
        from forerun._backends.torch.device import open_device

        threads = options.threads or usable_cores()
        return [TorchBackend(each, options, open_device(device, threads)) for each in networks]
    team = start_threads(options.threads)
    backends = [NativeBackend(network, options, team, prompts) for network in networks]
    notes += [note for backend in backends for note in backend.packing_notes]
    capabilities = backends[0].capabilities
    backends[0].capabilities = dataclasses.replace(capabilities, notes=capabilities.notes + notes)
    return list(backends)


def choose_device(options: LoadOptions) -> tuple[str | None, list[str]]:
    """The torch backend's device (None for the native backend), and notes on that choice."""
    if options.backend == "native" or (options.device == "cpu" and not torch_only(options)):
        return None, []
    device = visible_accelerator() if options.device == "auto" else options.device
    if asked := torch_only(options):
        if missing := _why_no_torch():
            raise SettingError(f"{asked[0]} needs the torch backend, but {missing}")
        from forerun._backends.torch.device import why_absent

        if options.device == "auto":  # PyTorch may know of GPUs that we do not look for
            return next(name for name in ("cuda", "mps", "cpu") if not why_absent(name)), []
        if absent := why_absent(options.device):
            raise SettingError(
                f'device="{device}" cannot be used: {absent}, or choose device="cpu"'
            )
        return device, []
    if not device:
        return None, []
    if obstacle := _obstacle(device, options):
        # Only an unused NVIDIA GPU gets a note: most Macs have no PyTorch and do well without it.
        return None, [f"the NVIDIA GPU is not used: {obstacle}"] if device == "cuda" else []
    return device, []


def visible_accelerator() -> str | None:
    """Found without importing torch, which takes seconds."""
    if sys.platform == "darwin":
        import platform  # slow to import, and other systems can do without

        if platform.machine() == "arm64":
            return "mps"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return "cuda" if not hidden and any(Path(node).exists() for node in _NVIDIA_NODES) else None


def _obstacle(device: str, options: LoadOptions) -> str | None:
    if native := native_only(options):
        names = " and ".join(option.partition("=")[0] for option in native)
        return f"only the native backend runs {' and '.join(native)}; leave {names} out to use it"
    if missing := _why_no_torch():
        return missing
    from forerun._backends.torch.device import why_absent

    return why_absent(device)


def _why_no_torch() -> str | None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return f"PyTorch is not installed; {_INSTALL}"
        return f"PyTorch cannot be imported ({' '.join(str(error).split())}); {_INSTALL} again"
    return None
