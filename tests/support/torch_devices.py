"""Stand-ins that let the CPU check what a GPU depends on, and a count of the host's reads."""

import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import forerun
from forerun._backends import choose
from forerun._backends.torch import device as devices
from support.engine import loop_of

# The operations whose result, or its shape, the host can know only by waiting for the device.
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "is_nonzero")
_READING = ("cpu", "numpy", "tolist", "__array__", "synchronize")


def _on_gpu(name, present):
    marks = [pytest.mark.gpu, pytest.mark.skipif(not present, reason=f"no {name} device")]
    return pytest.param(name, marks=marks)


GPUS = [_on_gpu("cuda", torch.cuda.is_available()), _on_gpu("mps", torch.mps.is_available())]
DEVICES = ["cpu", "replayed", *GPUS]


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert not any(word in operation.name() for word in (*_WAITING, "lift_fresh")), operation
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, arguments, keywords or {}, result))
        return result


class ReplayingDevice(devices.Device):
    """Like a CUDA graph, it repeats the first run's operations on the first run's memory."""

    asynchronous = True

    def __init__(self, threads):
        super().__init__(torch.device("cpu"), threads)
        self.tapes, self.replays = {}, 0

    def repeat(self, key, work):
        if key not in self.tapes:
            with _Tape() as tape:
                work()
            self.tapes[key] = tape.calls
            return
        self.replays += 1
        for operation, arguments, keywords, first in self.tapes[key]:
            again = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(first), tree_leaves(again), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class FakeCard:
    """An NVIDIA card played by the CPU. It counts its tensors' memory, and can have a fault.

    `fault(name, arguments, result)` sees each operation. It may raise, or change the result.
    """

    def __init__(self, patch, memory=4 << 30, dtype="bfloat16", fault=None):
        self.memory, self.fault, self.peak, self._storages = memory, fault, 0, {}
        self.claimed = 0  # free memory that it reports but does not have
        card = self

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
                result = operation(*arguments, **keywords or {})
                if card.fault:
                    card.fault(operation.name().removeprefix("aten::"), arguments, result)
                card._count(tree_leaves((arguments, result)))
                return result

        class OnCard(devices.Device):
            asynchronous, default_dtype = True, dtype

            def __init__(self, threads):
                super().__init__(torch.device("cpu"), threads)
                self.name = "cuda"

            def free_memory(self):
                return card.memory + card.claimed - card.held

            def held_memory(self):
                return card.held

            def _selected(self):
                return Operations()

        def open_device(name, threads):
            return OnCard(1) if name == "cuda" else devices.Device(torch.device(name), 1)

        patch.setattr(choose, "visible_accelerator", lambda: "cuda")
        patch.setattr(devices, "why_absent", lambda name: None)
        patch.setattr(devices, "open_device", open_device)

    @property
    def held(self):
        self._storages = {ref: size for ref, size in self._storages.items() if not ref.expired()}
        return sum(self._storages.values())

    def _count(self, values):
        storages = [each.untyped_storage() for each in values if isinstance(each, torch.Tensor)]
        new = {StorageWeakRef(each): each.nbytes() for each in storages if each.nbytes() > 2048}
        if new.keys() - self._storages.keys():
            self._storages |= new
            self.peak = max(self.peak, held := self.held)
            if held > self.memory:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")


@contextlib.contextmanager
def torch_options(device):
    """The options for loading on one of DEVICES."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "replayed":
            patch.setattr(devices, "open_device", lambda name, threads: ReplayingDevice(threads))
        place = "cpu" if device == "replayed" else device
        yield {"backend": "torch", "device": place, "dtype": "float32"}


def load_torch(source, device="cpu", **options):
    with torch_options(device) as chosen:
        return forerun.load(source, **{"threads": 1} | chosen | options)


def watch_reads(model):
    """A list that gains every read of a tensor that the engine's thread makes."""
    loop, reads = loop_of(model), []
    step = loop.step

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ in _READING:
                reads.append(function.__name__)
            return function(*arguments, **keywords or {})

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            name = operation.name().removeprefix("aten::")
            if name == "item" or any(word in name for word in _WAITING):
                reads.append(name)
            return operation(*arguments, **keywords or {})

    def watched(announce):
        with Functions(), Operations():
            step(announce)

    loop.step = watched
    return reads
