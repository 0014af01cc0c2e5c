"""`forerun list`"""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

from forerun import ForerunError, ModelError
from forerun._api.adapters import with_adapters
from forerun._api.encoder_plan import forecast_encoder
from forerun._api.memory import Fit
from forerun._api.opening import open_checkpoint, require_vocabulary
from forerun._api.uses import USES
from forerun._backends.choose import visible_accelerator
from forerun._backends.native.backend import plan_capabilities
from forerun._cli.config import config_file, read_config
from forerun._cli.manage.holdings import Holding, holdings, own_files, size_of
from forerun._cli.terminal import say, write_text
from forerun._formats.adapter_files import NoBase, base_of, is_adapter
from forerun._formats.files import shown_bytes
from forerun._formats.handles import ModelFiles
from forerun._formats.hub_cache import hub_folder
from forerun._formats.mmproj_files import holds_mmproj
from forerun._formats.names import PROGRAMS, program_of
from forerun._formats.ollama_store import is_manifest, unreadable_stores
from forerun._formats.packed import cache_folder
from forerun._formats.packed_budget import VARIABLE, budget
from forerun._formats.prefix_folder import disk_cache_usage
from forerun._formats.source import locate_offline
from forerun._machine import usable_memory
from forerun._models.checkpoint import Checkpoint, OnlyAHead
from forerun._models.heads.tuned import tuned_folder
from forerun._models.retrieval import is_encoder, recipe_of
from forerun._settings.options import LoadOptions


class _Verdict(NamedTuple):
    kind: Literal["model", "embedding", "rerank", "adapter", "mmproj", "draft_head"]
    what: str = ""  # in words, for anything but a model that writes
    problem: str | None = None  # why a load with no options would refuse it


_HEAD, _MMPROJ = "a draft head, which its model uses", "a picture encoder, for a GGUF model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the models as a JSON array")


def run(arguments: argparse.Namespace) -> None:
    models, folder = holdings(), cache_folder()
    for store in unreadable_stores():
        say(f"Ollama's models in {store} are left out, since you may not read them.")
    if arguments.json:
        print(json.dumps([_facts(model) for model in models], default=str))
        return
    most, width = budget(folder), max([len("MODEL"), *(len(model.source) for model in models)])

    def show(source: str, downloaded: str, packed: str, remark: str) -> None:
        write_text(f"{source:<{width}}  {downloaded:>10}  {packed:>9}  {remark}".rstrip() + "\n")

    if models:
        show("MODEL", "DOWNLOADED", "PACKED", "")
    else:
        say("There are no models here yet; `forerun download` fetches one.")
    for model in models:
        show(*_row(model))
    _mention_presets()
    say(f"Downloads are kept in {hub_folder()}, packed weights in {folder}.")
    used = shown_bytes(size_of(folder.glob("*.packed")))
    say(f"Packed weights take {used} of a budget of {shown_bytes(most)}, which {VARIABLE} sets.")
    if tuned := size_of(filter(os.path.isfile, tuned_folder().rglob("*"))):
        say(f"Tuned heads and their text take another {shown_bytes(tuned)}, in {tuned_folder()}.")
    prefixes, stored = disk_cache_usage()
    if stored:
        say(f"Cached prompts take another {shown_bytes(stored)}, in {prefixes}.")


def _mention_presets() -> None:
    try:
        config = read_config()
    except ForerunError as error:
        say(f"note: no presets are shown, since {error}")
        return
    if config.presets:
        say(f"Presets, from {config_file()}:")
    width = max(map(len, config.presets), default=0)
    for name, preset in config.presets.items():
        say(f"  {name:<{width}}  {preset.source}" + " (the default)" * (name == config.model))


def _facts(model: Holding) -> dict[str, object]:
    kind, _, problem = _judge(model.path) if model.path else (None, "", None)
    facts = {"kind": kind, "runs": problem is None if model.path else None, "problem": problem}
    return dataclasses.asdict(model) | {"path": _place(model), **facts}


def _place(model: Holding) -> Path | None:
    """As `forerun where` has it."""
    if model.path and is_manifest(model.path):
        return next(iter(own_files(model.path)), None)
    return model.path


def _row(model: Holding) -> tuple[str, str, str, str]:
    packed = shown_bytes(model.packed_bytes) if model.packed_bytes else "-"
    if model.downloaded_bytes is None:
        downloaded, remark = "-", "your own files" if model.path else "its files are gone"
    else:
        downloaded, remark = shown_bytes(model.downloaded_bytes), "" if model.path else "incomplete"
    if program := program_of(model.source):
        remark = f"from {PROGRAMS[program]}"
    remarks = [remark]
    if model.path:
        _, what, problem = _judge(model.path)
        remarks.append(what)
        if problem and problem != what:  # only the cause; `forerun info` gives the remedy too
            place = _place(model) or model.path
            cause = problem.replace(f"{place}{os.sep}", "").replace(str(place), "it")
            remarks.append(f"cannot run: {cause.partition('; ')[0]}")
    return model.source, downloaded, packed, "; ".join(filter(None, remarks))


def _judge(path: Path) -> _Verdict:
    try:
        with ModelFiles() as files:
            if is_adapter(path, files):
                return _of_adapter(path, files)
            if holds_mmproj(path, files):
                return _Verdict("mmproj", _MMPROJ, _MMPROJ)
            return _of_model(open_checkpoint(path, None, files), files)
    except OnlyAHead:
        return _Verdict("draft_head", _HEAD, _HEAD)
    except ModelError as error:
        return _Verdict("model", problem=str(error))


def _of_model(checkpoint: Checkpoint, files: ModelFiles) -> _Verdict:
    options, memory, recipe = LoadOptions(), usable_memory(), recipe_of(checkpoint)
    if checkpoint.adapter:
        checkpoint = with_adapters(checkpoint, options, files)
    verdict = _Verdict(recipe.use, USES[recipe.use].noun) if recipe else _Verdict("model")
    if is_encoder(checkpoint):
        require_vocabulary(checkpoint, files)
        shortage = forecast_encoder("it", checkpoint, options, memory).shortage
        return verdict._replace(problem=str(shortage) if shortage else None)
    plan_capabilities(checkpoint.network, options, memory)
    require_vocabulary(checkpoint, files)
    if visible_accelerator() == "cuda":  # whose own memory only PyTorch can tell, and slowly
        return verdict
    fit = Fit([checkpoint.network], list, memory)
    return verdict._replace(problem=fit.shortage("it", options.quant))


def _of_adapter(path: Path, files: ModelFiles) -> _Verdict:
    """One that names no base, or whose base is not here, still runs as the lora option."""
    try:
        base = base_of("it", path, files)
    except NoBase:
        return _Verdict("adapter", "a LoRA adapter")
    what = f"a LoRA adapter for {base}"
    try:
        checkpoint = open_checkpoint(locate_offline(base), None, files)
    except ModelError:
        return _Verdict("adapter", what)
    try:
        with_adapters(checkpoint, LoadOptions(lora=str(path)), files)
    except ModelError as error:
        return _Verdict("adapter", what, str(error))
    return _Verdict("adapter", what)
