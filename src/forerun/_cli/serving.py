"""A server's life: its port opens, its models are checked, and it runs until it is stopped."""

import asyncio
import dataclasses
import functools
import gc
import os
import socket
import threading
import webbrowser
from collections.abc import Mapping
from typing import Any

from forerun import Model, ModelError
from forerun._api.model import runtime_of
from forerun._cli.report import counted, describe
from forerun._machine import share_one_heap
from forerun._server import limits
from forerun._server.catalogue import Catalogue, ModelEntry
from forerun._server.dialects import DIALECTS
from forerun._server.exchange import LOG, one_line
from forerun._server.guard import Access
from forerun._server.listening import Server, url_of
from forerun._server.log import logging_to_stderr
from forerun._server.offering import ModelSpec, Offering
from forerun._server.residency import LOADING_THREAD, Residency, on_own_thread
from forerun._server.service import Service

_PATIENCE_SECONDS = 1.0  # a start that takes longer says what it is doing


@dataclasses.dataclass(kw_only=True)
class Serving:
    asked: list[ModelSpec]  # the first is the default
    presets: list[ModelSpec]  # those that were not asked for
    # The options and settings of all other models on this machine, if they are to be served.
    others: tuple[Mapping[str, Any], Mapping[str, Any]] | None
    memory_bytes: int
    keep_seconds: float
    log_prompts: bool
    open_page: bool

    def run(self, bound: socket.socket, access: Access) -> int:
        share_one_heap()  # so that an unloaded model's memory can go back to the system
        self._offering = offering = Offering([*self.asked, *self.presets], self._loaded)
        discover = self.others and functools.partial(offering.discover, *self.others)
        residency = Residency(self.memory_bytes, self.keep_seconds)
        self._service = Service(
            Catalogue(offering.named, discover), residency, DIALECTS, log_prompts=self.log_prompts
        )
        server = Server(self._service, access, functools.partial(self._start, bound), _draining)
        with logging_to_stderr():
            try:
                server.run([bound])
            finally:
                residency.close()
        status = 130 if server.interrupted else 0
        if not server.failure and any(t.name == LOADING_THREAD for t in threading.enumerate()):
            os._exit(status)  # a load cannot be stopped, and would abort an orderly exit
        if server.failure:
            raise server.failure
        return status

    async def _start(self, bound: socket.socket) -> None:
        gc.freeze()  # or parsing a large body sets off scans of all that was imported
        service, port = self._service, bound.getsockname()[1]
        slow = asyncio.get_running_loop().call_later(
            _PATIENCE_SECONDS, lambda: _say(f"Port {port} is open; {service.starting}")
        )
        presets = {spec.name for spec in self.presets}
        asked = [
            entry
            for entry in self._offering.named
            if entry.name not in presets and not entry.parent
        ]
        if len(asked) == 1 and not self.others:
            service.starting = f"loading {asked[0].name}"
            what = await self._load_now(asked[0])
        else:
            for entry in asked:
                service.starting = f"fetching {entry.name}"
                await on_own_thread(functools.partial(self._offering.fetch, entry))
            service.residency.start()
            await service.catalogue.refresh()
            if not service.catalogue.entries:
                raise ModelError("there is no model on this machine; `forerun pull` fetches one")
            what = f"{(await service.catalogue.find(None)).name} by default"
        if others := len(service.catalogue.entries) - 1:
            what += f", and {counted(others, 'other model')},"
        slow.cancel()
        service.starting, url = None, url_of(bound)
        _say(f"Serving {what} at {url}")
        if self.open_page:
            threading.Thread(target=_open_page, args=[url], daemon=True).start()

    async def _load_now(self, entry: ModelEntry) -> str:
        self._offering.may_download.add(entry.instance)
        with self._service.residency.lease(entry.instance, first=True) as lease:
            self._service.residency.start()
            model = await lease.model
        self._offering.may_download.clear()
        return f"{entry.name} ({describe(model.info)})"

    def _loaded(self, name: str, model: Model) -> None:
        for note in model.info.notes:
            _say(f"note: {note}")
        runtime = runtime_of(model)
        if runtime.chat_template is None and "completion" in model.info.capabilities:
            _say("note: the model has no usable chat template; use /v1/completions, not chat")
        if not self._service.starting:
            _say(f"Loaded {name} ({describe(model.info)}) in {runtime.load_ms / 1000:.1f} s")


def _say(message: str) -> None:
    LOG.info("%s", one_line(message))


def _draining(requests: int) -> None:
    _say(
        f"Waiting up to {limits.SHUTDOWN_SECONDS:g} s for {counted(requests, 'request')}; "
        "Ctrl-C stops at once"
    )


def _open_page(url: str) -> None:
    if not webbrowser.open(url):
        _say("note: no browser could be opened; go to the address above")
