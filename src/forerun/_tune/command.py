"""A tune from start to end: opens the model, runs the tuner, and tells where the head is."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from forerun._api.adapters import refuse_adapters
from forerun._api.fetching import fetch_whole_model
from forerun._api.heads import Heads
from forerun._api.loading import load
from forerun._api.model import runtime_of
from forerun._api.opening import open_model, require_language_model
from forerun._errors import ForerunError, ModelError, SettingError
from forerun._formats.atomic import explaining_writes, replacing
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program
from forerun._models.heads.tuned import is_newer, is_tuned, tuned_path
from forerun._models.network import Network
from forerun._progress import wanted
from forerun._settings.fields import SOURCE
from forerun._settings.options import NO_HEAD, resolve_options
from forerun._tune.countdown import Countdown
from forerun._tune.head_file import Head, head_bytes, read_head
from forerun._tune.tuner import Result, Tuner
from forerun._tune.workspace import open_workspace

Tell = Callable[[str], None]
_SHORTEST_CONTEXT = 32


def tune(
    source: str, given: Mapping[str, Any], deadline: float | None, out: Path | None, tell: Tell
) -> Result | None:
    """`given` are options of the load. Without a deadline, it only copies the head to `out`."""
    options = resolve_options({**given, "backend": "native"})
    options = dataclasses.replace(options, progress=wanted(options.progress))
    if out:
        _require_writable(out)
    elif deadline is None:
        raise SettingError("with --minutes 0 there is nothing to do; give more minutes, or --out")
    path = fetch_whole_model(SOURCE.check("source", source), options)
    if is_program(path):
        raise ModelError(
            f"{source} is an exported program, which runs no draft head; tune the folder or GGUF "
            "file that it came from"
        )
    with ModelFiles() as files:
        checkpoint, vocabulary = open_model(path, options, files)
        require_language_model(checkpoint, "tuning a draft head")
        refuse_adapters(checkpoint, options, "a tune")
        network, result = checkpoint.network, None
        usual, _ = Heads(checkpoint, vocabulary, options, files).attempt(lambda n: n.draft_head)
        if ships := usual and usual.kind != "tuned":
            tell("note: this model ships a draft head, which is usually better than a tuned one")
        if deadline is not None:
            result = _teach(path, given, network, deadline, tell)
            use = "name it with --draft-head" if ships else "later loads use it"
            tell(f"The head is {tuned_path(network)}; {use}.")
        elif not tuned_path(network).exists():
            raise ForerunError(f"{source} has no tuned head yet; give some --minutes")
        if out:
            head = result.head if result else read_head(tuned_path(network), network)
            with explaining_writes(out), replacing(out) as partial:
                size = partial.write_bytes(head_bytes(head, network))
            tell(f"Wrote {out}: {size / 1e6:,.1f} MB")
    return result


def _teach(
    path: Path, given: Mapping[str, Any], network: Network, deadline: float, tell: Tell
) -> Result:
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(open_workspace(network))
        earlier = _earlier_head(network, tell)
        model = stack.enter_context(load(path, backend="native", draft_head=NO_HEAD, **given))
        runtime = runtime_of(model)
        for note in runtime.info.notes:
            tell(f"note: {note}")
        if (room := runtime.room).tokens < _SHORTEST_CONTEXT:
            raise SettingError(
                f"a tune needs room for {_SHORTEST_CONTEXT} tokens, but {room.limit}; {room.remedy}"
            )
        if workspace.kept:
            tell(f"Going on from {workspace.kept:,} tokens that an earlier tune wrote.")
        pool = stack.enter_context(ThreadPoolExecutor(runtime.info.threads))
        clock = Countdown(deadline, shown=given.get("progress") is not False)
        try:
            with contextlib.closing(clock):
                result = Tuner(runtime, network, workspace, pool, clock).run(earlier)
        except KeyboardInterrupt:
            tell("\nStopped. The same command goes on from here.")
            raise
    size = sum(file.stat().st_size for file in workspace.folder.iterdir()) / 1e6
    tell(
        f"It learnt from {workspace.kept:,} tokens. Only a later tune needs them "
        f"({size:,.0f} MB): {workspace.folder}"
    )
    return result


def _earlier_head(network: Network, tell: Tell) -> Head | None:
    if not (path := tuned_path(network)).exists():
        return None
    try:
        return read_head(path, network)
    except ModelError:
        if is_newer(path):
            raise ForerunError(
                f"a later Forerun made this model's head; upgrade Forerun, or delete {path}"
            ) from None
        tell(f"note: {path} cannot be used, and will be replaced")
        return None


def _require_writable(out: Path) -> None:
    """Before the minutes are spent. A model's own weights have the same ending as a head."""
    if out.suffix != ".safetensors" or os.path.isdir(out):  # noqa: PTH112 - this never raises
        raise SettingError(f"cannot write the head to {out}; name a file that ends in .safetensors")
    with explaining_writes(out), ModelFiles() as files:
        if out.exists() and out.stat().st_size and not is_tuned(out, files):
            raise SettingError(f"{out} exists, and is not a tuned head; name another file")
        tempfile.TemporaryFile(dir=out.resolve().parent).close()
