"""All that differs between CUDA, MPS and the CPU."""

import contextlib
import gc
import math
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun._backends.budget import WORKING_BYTES
from forerun._errors import OutOfMemory
from forerun._ledger import LEDGER
from forerun._machine import available_memory, usable_memory

# Each model has a thread of its own. Starting a capture or emptying PyTorch's pool waits for the
# whole GPU, which CUDA forbids while another thread captures a graph.
_CAPTURING = threading.RLock()


def why_absent(name: str) -> str | None:
    """Why PyTorch cannot use this device, and the remedy. None if it can."""
    if name == "cuda":
        # PyTorch gives the cause, such as a driver that is too old, only as a warning.
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            if torch.cuda.is_available():
                return None
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            return (
                f"PyTorch {torch.__version__} was built without CUDA, as pip's default build for "
                "Windows is; install a CUDA build of it from pytorch.org"
            )
        cause = "".join(f" ({first_line(each.message)})" for each in said[:1])
        return (
            f"PyTorch finds no CUDA GPU{cause}; check the driver (nvidia-smi) and "
            "CUDA_VISIBLE_DEVICES"
        )
    if name == "mps" and not torch.backends.mps.is_available():
        return "PyTorch finds no Apple GPU; use macOS 14 or later on Apple silicon"
    return None


def why_failed(error: Exception) -> str:
    """An error that PyTorch raised on a GPU, as a cause and a remedy."""
    said, version = first_line(error) or type(error).__name__, torch.__version__
    if "no kernel image" in said:
        return (
            f"PyTorch {version} has no kernels for this card ({said}); install a build from "
            "pytorch.org that supports it"
        )
    if isinstance(error, NotImplementedError):
        said = said.partition(". If you want")[0]
        return f"PyTorch {version} lacks an operation that this model needs ({said}); update it"
    return f"PyTorch {version} failed there ({said}); update it and the GPU's driver"


def first_line(error: object) -> str:
    """PyTorch's messages go on with advice for its own developers."""
    return str(error).strip().partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")


def release_memory(name: str) -> None:
    """Returns to the driver what PyTorch still keeps of dropped tensors."""
    gc.collect()
    with _CAPTURING, contextlib.suppress(RuntimeError):  # a GPU that has failed may fail here too
        torch.get_device_module(name).empty_cache()


class Device:
    """Work is queued and not waited for, except in `download`. This base class is the CPU."""

    default_dtype = "float32"
    asynchronous = False

    def __init__(self, place: torch.device, threads: int) -> None:
        self.place, self.name, self.threads = place, place.type, threads

    def free_memory(self) -> int:
        """What other models and other programs leave, now."""
        return usable_memory()

    def held_memory(self) -> int:
        """What this process's tensors take, where that lessens `free_memory`."""
        return 0

    def probe(self) -> None:
        """Raises if not even the simplest kernel runs."""
        with self.working("starting", "close other programs that use it"):
            self.download(torch.ones(8, device=self.place) * 2)

    @contextlib.contextmanager
    def working(self, doing: str, remedy: str) -> Iterator[None]:
        """Must wrap every use of the device, on any thread. It explains out-of-memory errors."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        try:
            with torch.inference_mode(), self._selected():
                yield
        except RuntimeError as error:
            # Only CUDA's allocator has an error class. The CPU, MPS and cuBLAS give just a text.
            signs = "out of memory", "can't allocate memory", "invalid buffer size", "alloc_failed"
            if isinstance(error, torch.OutOfMemoryError) or any(
                sign in str(error).lower() for sign in signs
            ):
                raise OutOfMemory(f"out of {self.name} memory while {doing}; {remedy}") from None
            raise

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """The array must not be changed afterwards."""
        staged = self._stage(torch.from_numpy(array))
        if into is None:
            return staged.to(self.place, non_blocking=True)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """The one place where the host waits."""
        return tensor.numpy(force=True)

    def mark(self) -> Any:
        """A timing event: it records when the device reaches this point in its queue."""
        return time.perf_counter()

    def seconds(self, start: Any, stop: Any) -> float:
        """The time between two marks. A later download must have finished."""
        return float(stop - start)

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        """Runs `work`, or replays it. One key must always mean the same operations and buffers."""
        work()

    def _selected(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor


class _Accelerator(Device):
    default_dtype = "bfloat16"
    asynchronous = True

    def mark(self) -> Any:
        with contextlib.suppress(RuntimeError):
            event = torch.get_device_module(self.place).Event(enable_timing=True)
            event.record()
            return event
        return None

    def seconds(self, start: Any, stop: Any) -> float:
        """0 if the device cannot tell. MPS refuses two events that finished out of order."""
        with contextlib.suppress(RuntimeError, ValueError):
            if start is not None and stop is not None:
                milliseconds = float(start.elapsed_time(stop))
                return milliseconds / 1000 if 0 < milliseconds < math.inf else 0.0
        return 0.0


class _Cuda(_Accelerator):
    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device()), threads)
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            self.default_dtype = "float16"
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        # Graphs write their results to buffers outside this memory pool, so all can share it.
        self._pool = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    def free_memory(self) -> int:
        unused = torch.cuda.memory_reserved(self.place) - self.held_memory()
        return torch.cuda.mem_get_info(self.place)[0] + unused

    def held_memory(self) -> int:
        return torch.cuda.memory_allocated(self.place)

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        if key in self._graphs:
            self._graphs[key].replay()
            return
        # The first run does the work and warms the libraries up. Capturing then runs nothing.
        main = torch.cuda.current_stream()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            work()
        main.wait_stream(self._side)
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local")
        # Starting a capture makes state that the whole process shares, which other code could
        # not update if it were made in inference mode.
        with _CAPTURING, torch.inference_mode(False), capture, torch.inference_mode():
            work()
        self._graphs[key] = graph

    def _selected(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.place)

    def _stage(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory may wait for the queue. PyTorch keeps a pinned block alive
        # until its copy is done.
        return tensor.pin_memory() if tensor.numel() else tensor


class _Mps(_Accelerator):
    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("mps"), threads)
        self._staged: list[Tensor] = []  # queued copies read these, until the next download

    def free_memory(self) -> int:
        """It is main memory, which native models and other programs use too."""
        unused = torch.mps.driver_allocated_memory() - self.held_memory()
        limits = (
            torch.mps.recommended_max_memory() - self.held_memory(),
            usable_memory() - WORKING_BYTES - LEDGER.used_bytes,
            available_memory() + unused,
        )
        return max(0, min(limits))

    def held_memory(self) -> int:
        return torch.mps.current_allocated_memory()

    def download(self, tensor: Tensor) -> NDArray[Any]:
        array = super().download(tensor)
        self._staged.clear()
        return array

    def _stage(self, tensor: Tensor) -> Tensor:
        self._staged.append(tensor)
        return tensor


def open_device(name: str, threads: int) -> Device:
    if name == "cpu":
        return Device(torch.device("cpu"), threads)
    return _Cuda(threads) if name == "cuda" else _Mps(threads)
