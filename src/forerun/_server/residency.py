"""Decides which models are in memory. Used only from the event loop.

A request takes a lease on its model, and a model with leases stays. One task does all the loading
and unloading, for the request that has waited longest. If only busy models could make room, they
get no new leases, so that no request waits for ever.
"""

import asyncio
import contextlib
import gc
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Literal, TypeVar

from forerun._api.card import ModelCard
from forerun._api.model import Model, runtime_of
from forerun._errors import ForerunError, ModelError, OutOfMemory, SettingError
from forerun._ledger import LEDGER
from forerun._machine import release_freed_memory, usable_memory
from forerun._server.exchange import LOG

T = TypeVar("T")
State = Literal["unloaded", "waiting", "loading", "loaded"]

LOADING_THREAD = "forerun-load"
_MODEL_BYTES = 64 << 20  # besides its weights and cache: its tokenizer, and a pass's buffers
_GRACE_SECONDS = 0.5  # an idle model stays at least this long: the next request may be on its way


class Lease:
    def __init__(self, since: float) -> None:
        self.model: asyncio.Future[Model] = asyncio.get_running_loop().create_future()
        self.since = since


class Instance:
    """One source with one set of options, loaded or not."""

    def __init__(
        self, name: str, load: Callable[[], Model], read_card: Callable[[], ModelCard]
    ) -> None:
        self.name, self.load, self._read_card = name, load, read_card
        self.card: ModelCard | None = None  # once it has been read
        self.sees: bool | None = None  # whether it has a picture encoder, once it has been listed
        self.model: Model | None = None
        self.users: set[Lease] = set()
        self.waiting: set[Lease] = set()
        self.loading = False
        self.leaving = False  # it takes no new users
        self.last_used = 0.0
        self.keep_seconds = math.inf

    def read_card(self) -> ModelCard:
        """Reads it anew, and keeps it. That is slow, so it is for another thread."""
        self.card = self._read_card()
        return self.card

    @property
    def state(self) -> State:
        if self.model:
            return "loaded"
        return "loading" if self.loading else "waiting" if self.waiting else "unloaded"

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if nobody asks for it meanwhile."""
        idle = 0 if self.users else time.perf_counter() - self.last_used
        return max(self.keep_seconds, _GRACE_SECONDS) - idle

    @property
    def memory_bytes(self) -> int:
        """Its weights and as much of its cache as has been used, and its draft model's."""
        if not (model := self.model):
            return 0
        draft = runtime_of(model).options.draft_model
        own = LEDGER.bytes_of(model.info.source) or model.info.weight_bytes
        return own + (LEDGER.bytes_of(draft) if draft else 0)

    @property
    def stopped(self) -> bool:
        return bool(self.model and runtime_of(self.model).engine.closed)


class Residency:
    def __init__(self, memory_bytes: int, keep_seconds: float) -> None:
        self.memory_bytes, self.keep_seconds = memory_bytes, keep_seconds
        self.instances: set[Instance] = set()  # that have ever been asked for
        self.on_unloaded: Callable[[], object] = lambda: None
        self._machine_bytes = usable_memory()
        self._changed = asyncio.Event()
        self._most_models = math.inf  # set while a load that ran out of memory is tried again

    @contextlib.contextmanager
    def lease(
        self, instance: Instance, keep_seconds: float | None = None, *, first: bool = False
    ) -> Iterator[Lease]:
        lease = Lease(-math.inf if first else time.perf_counter())
        self.instances.add(instance)
        instance.waiting.add(lease)
        if keep_seconds is not None:
            instance.keep_seconds = keep_seconds
        elif not instance.model or instance.keep_seconds < self.keep_seconds:
            instance.keep_seconds = self.keep_seconds
        self._grant(instance)
        self._changed.set()
        try:
            yield lease
        finally:
            instance.waiting.discard(lease)
            instance.users.discard(lease)
            instance.last_used = time.perf_counter()
            self._changed.set()

    def dismiss(self, instance: Instance) -> None:
        """Unloads a model as soon as it is idle."""
        instance.keep_seconds = 0
        instance.last_used -= _GRACE_SECONDS
        self._changed.set()

    @property
    def loaded(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.model]

    @property
    def used_bytes(self) -> int:
        return self._bytes_of(self.loaded)

    def start(self) -> None:
        """Until now, requests have only waited."""
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            if not await self._step():
                soonest = min(
                    (s.seconds_left for s in self.loaded if not s.users), default=math.inf
                )
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(soonest, 3600)):
                        await self._changed.wait()

    def close(self) -> None:
        for instance in self.loaded:
            assert instance.model
            instance.model.close()

    async def _step(self) -> bool:
        """Loads or unloads one model, if there is anything to do now."""
        absent = [
            instance for instance in self.instances if instance.waiting and not instance.model
        ]
        wanted = min(
            absent, key=lambda instance: min(w.since for w in instance.waiting), default=None
        )
        if wanted and not wanted.card and self.loaded:
            return await self._attempt(wanted, Instance.read_card)
        if not wanted:
            self._most_models = math.inf
        surplus = self._surplus(wanted)
        for instance in self.loaded:
            instance.leaving = instance in surplus
            self._grant(instance)
        for instance in self.loaded:
            if not instance.users and (why := self._reason_to_go(instance)):
                await self._unload(instance, why)
                return True
        return bool(wanted and not surplus and await self._attempt(wanted, self._load))

    def _surplus(self, wanted: Instance | None) -> list[Instance]:
        """The models that have to go: idle ones before busy ones, the least recently used first."""
        staying = sorted(self.loaded, key=lambda s: (bool(s.users), not s.leaving, s.last_used))
        needed = wanted.card.weight_bytes + _MODEL_BYTES if wanted and wanted.card else 0
        if needed > self._machine_bytes:  # its load will be refused, so nothing need go for it
            needed = 0
        surplus: list[Instance] = []
        # Caches grow, so there may be too much although no model is wanted. Then one may stay.
        while len(staying) > (not wanted) and (wanted or not staying[0].users):
            fits = self._bytes_of(staying) + needed <= self.memory_bytes
            if fits and len(staying) < self._most_models:
                break
            surplus.append(staying.pop(0))
        return surplus + self._off_gpu(wanted, staying)

    def _off_gpu(self, wanted: Instance | None, staying: list[Instance]) -> list[Instance]:
        """Idle models that make room on the GPU. If that is not enough, the CPU runs the next."""
        if not (wanted and (card := wanted.card) and card.gpu_bytes):
            return []
        infos = {s: s.model.info for s in staying if s.model and s.model.info.device != "cpu"}
        sizes = {s: info.weight_bytes + info.cache_bytes for s, info in infos.items()}
        lacking, idle = card.gpu_bytes + sum(sizes.values()) - card.gpu_room, []
        for instance in sizes:
            if lacking > 0 and not instance.users:
                idle.append(instance)
                lacking -= sizes[instance]
        return idle if lacking <= 0 else []

    def _bytes_of(self, instances: list[Instance]) -> int:
        return sum(instance.memory_bytes + _MODEL_BYTES for instance in instances)

    def _reason_to_go(self, instance: Instance) -> str | None:
        if instance.leaving:
            return "to make room"
        if instance.stopped and instance.waiting:
            return "after its engine stopped"
        return "as it was idle" if instance.seconds_left <= 0 else None

    def _grant(self, instance: Instance) -> None:
        if instance.model and not instance.leaving and not instance.stopped:
            for lease in instance.waiting:
                if not lease.model.done():
                    lease.model.set_result(instance.model)
            instance.users.update(instance.waiting)
            instance.waiting.clear()

    async def _attempt(self, instance: Instance, work: Callable[[Instance], object]) -> bool:
        instance.loading = True
        try:
            await on_own_thread(lambda: work(instance))
        except Exception as error:
            if isinstance(error, OutOfMemory | MemoryError) and self.loaded:
                # Such as on a GPU, where other programs take memory too.
                self._most_models = len(self.loaded)
                return True
            if not isinstance(error, ForerunError | OSError | MemoryError):
                LOG.exception("loading %s failed", instance.name)
            # Bare, since its traceback holds whatever had been loaded.
            kind = SettingError if isinstance(error, SettingError) else ModelError
            for lease in instance.waiting:
                if not lease.model.done():
                    lease.model.set_exception(kind(str(error) or "out of memory"))
            instance.waiting.clear()
        finally:
            instance.loading = False
        self._most_models, instance.last_used = math.inf, time.perf_counter()
        self._grant(instance)
        return True

    def _load(self, instance: Instance) -> None:
        instance.model = instance.load()

    async def _unload(self, instance: Instance, why: str) -> None:
        assert instance.model
        close, instance.model, instance.leaving = instance.model.close, None, False
        try:
            await asyncio.to_thread(close)
        except Exception:  # this task has to go on, or no model would ever be loaded again
            LOG.exception("closing %s failed", instance.name)
        del close
        self.on_unloaded()
        gc.collect()  # or its tokenizer and cache could stay while the next model is loaded
        release_freed_memory()
        LOG.info("Unloaded %s %s", instance.name, why)


async def on_own_thread(work: Callable[[], T]) -> T:
    """For work that may take minutes: unlike an executor's thread, nobody waits for it at exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # such as a panic in Rust, which would end whoever waits
            result.set_exception(ModelError(repr(error)))

    threading.Thread(target=run, name=LOADING_THREAD, daemon=True).start()
    return await asyncio.wrap_future(result)
