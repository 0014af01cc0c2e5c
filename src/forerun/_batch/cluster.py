"""Starting or joining Ray, and dividing it among workers."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forerun import ForerunError, SettingError
from forerun._batch.interrupts import ctrl_c_last
from forerun._machine import usable_cores
from forerun._settings.options import native_only, resolve_options

LOCAL = "local"
_HOST_AND_PORT = re.compile(r"(?P<host>[\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})")
_CONNECT_SECONDS = 10
_MOST_THREADS = 8  # by default: smaller workers spend less time waiting for their own threads
_OBJECT_STORE_BYTES = 512 << 20  # Ray would set aside nearly a third of the memory


class Split(NamedTuple):
    workers: int
    threads: int  # of each
    gpus: int  # of each


def check_address(address: str) -> None:
    if address.startswith("ray://"):
        raise SettingError(
            "Ray Data does not run over Ray Client (ray://); run this on a machine of the cluster, "
            "with --ray auto"
        )
    match = _HOST_AND_PORT.fullmatch(address)
    if address not in (LOCAL, "auto") and not (match and int(match["port"]) < 2**16):
        raise SettingError(
            f"--ray took {address!r} for its ADDRESS, which must be HOST:PORT or auto; for a "
            "local instance, put --ray after IN and OUT"
        )


def require_ray() -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise SettingError('--ray needs Ray Data; install it with `pip install "forerun[ray]"`')


@contextlib.contextmanager
def connected(address: str, workers: int | None, options: Mapping[str, Any]) -> Iterator[Split]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        keep_to_this_machine()
    elif match := _HOST_AND_PORT.fullmatch(address):
        _require_listener(match["host"].strip("[]"), int(match["port"]), address)
    import ray

    with ctrl_c_last(defer=False), contextlib.ExitStack() as stack:
        # Ray prints news to standard output, where the records may be going. Its logs have it too.
        nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
        stack.enter_context(contextlib.redirect_stdout(nowhere))
        stack.callback(ctrl_c_last(defer=True)(ray.shutdown))
        try:
            if address == LOCAL:
                start_instance(max(usable_cores(), (workers or 1) * options.get("threads", 1)))
            else:
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:  # Ray raises all kinds
            verb = "start Ray" if address == LOCAL else f"join Ray at {address}"
            raise ForerunError(f"cannot {verb}: {error}") from None
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        yield divide([node["Resources"] for node in nodes if node["Alive"]], workers, options)


def keep_to_this_machine() -> None:
    """Makes Ray listen on loopback only. Call it before Ray is imported."""
    # The name is odd, but it makes Ray use loopback on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or it saves one in ~/.ray


def start_instance(cores: int) -> None:
    from unittest import mock

    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, Ray starts a process for them that asks
    # the metadata addresses of three clouds where it is. There is no setting against that.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            LOCAL,
            num_cpus=cores,
            resources={"TPU": 0},  # detecting a TPU would query such an address too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
        )


def _require_listener(host: str, port: int, address: str) -> None:
    """Fails quickly if nothing listens there. Ray itself would keep trying for many minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ForerunError(
            f"no Ray answers at {address} ({error}); check the address, or start one with "
            "`ray start --head`"
        ) from None


def divide(
    nodes: Sequence[Mapping[str, float]], workers: int | None, options: Mapping[str, Any]
) -> Split:
    """`nodes` has each machine's resources. Workers and threads default to filling them."""
    gpus = int(_uses_gpus(options, any(node.get("GPU") for node in nodes)))
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]

    def room(threads: int) -> int:
        most = "GPU" if gpus else "CPU"
        return sum(int(min(node["CPU"] // threads, node[most])) for node in nodes)

    threads = options.get("threads")
    if threads is None and workers is not None:
        sizes = range(1, int(max((node["CPU"] for node in nodes), default=0)) + 1)
        threads = max((size for size in sizes if room(size) >= workers), default=1)
    elif threads is None:
        # Use as many GPUs, or else cores, as possible. In a tie, prefer larger workers.
        sizes = range(_MOST_THREADS, 0, -1)
        threads = max(sizes, key=lambda size: room(size) * (1 if gpus else size))
    if room(threads) < (workers or 1):
        each = f"{threads} CPU{'s' * (threads > 1)}{' and a GPU' * gpus}"
        raise SettingError(
            f"Ray has room for {room(threads)} workers with {each} each, not {workers or 1}; "
            "ask for less with --workers or --threads, or add machines"
        )
    return Split(workers or room(threads), threads, gpus)


def _uses_gpus(options: Mapping[str, Any], present: bool) -> bool:
    chosen = resolve_options(options)
    if chosen.device != "auto":
        return chosen.device == "cuda"
    is_native = chosen.backend == "native" or bool(native_only(chosen))
    return present and not is_native and importlib.util.find_spec("torch") is not None
