"""Opens an exported file, and checks the options of `load` against what was fixed at export."""

import dataclasses
import re
from pathlib import Path

from forerun._backends.exported.backend import ExportedBackend
from forerun._backends.exported.executorch import ExecuTorchProgram
from forerun._backends.exported.manifest import Manifest
from forerun._backends.exported.onnx import OnnxProgram
from forerun._backends.exported.program import Program
from forerun._errors import ModelError, SettingError
from forerun._formats.handles import ModelFiles
from forerun._formats.source import weights_beside
from forerun._settings.options import NO_HEAD, LoadOptions, torch_only


def open_program(
    path: Path, options: LoadOptions, files: ModelFiles
) -> tuple[Manifest, ExportedBackend]:
    """The returned manifest has this load's context, which may be below the exported one.

    The runtimes open their files by name, so this has to be called within `files.together()`.
    """
    asked = torch_only(options) + ['backend="native"'] * (options.backend == "native")
    if asked:
        raise SettingError(
            f"{asked[0]} does not apply to {path.name}, which runs on the CPU in its own runtime; "
            "leave it out"
        )
    if re.search("[\udc80-\udcff]", str(path)):  # the runtimes take names as text, never as bytes
        raise ModelError(f"the name of {str(path)!r} is not UTF-8 text; rename it")
    if options.cache_bytes is not None:
        raise SettingError(f"the cache of {path.name} was sized at export; leave cache_bytes out")
    if options.kv_cache != "f16":
        raise SettingError(
            f'kv_cache="{options.kv_cache}" runs only on the native backend, and the cache of '
            f"{path.name} was fixed at export; leave kv_cache out, or load the model itself"
        )
    if options.disk_cache_bytes:
        raise SettingError(
            f"disk_cache_bytes runs only on the native backend, and {path.name} keeps its cache to "
            "itself; leave disk_cache_bytes out, or load the model itself"
        )
    given = {
        "lora": options.lora,
        "mmproj": options.mmproj not in (None, NO_HEAD),
        "image_max_tokens": options.image_max_tokens,
    }
    if name := next(filter(given.get, given), None):
        raise SettingError(
            f"{name} runs only on the native backend, and the weights of {path.name} were fixed at "
            f"export; leave {name} out, or load the model itself"
        )
    if (options.max_batch or 1) > 1:
        raise SettingError(
            f"max_batch is {options.max_batch}, but {path.name} holds one sequence and cannot do "
            "batching; leave it out, and requests take turns"
        )
    file = files.open(path)
    program: Program
    if path.suffix.lower() == ".onnx":
        data = weights_beside(path)
        mapped = [files.open(data)] if files.exists(data) and data.is_file() else []
        program = OnnxProgram(path, sum(each.size for each in (file, *mapped)), options.threads)
    else:
        program, mapped = ExecuTorchProgram(file, options.threads), [file]

    manifest, model_info = program.manifest, program.manifest.model_info
    if options.quant not in ("auto", manifest.quant):
        raise SettingError(
            f"the weights of {path.name} were fixed at export; leave quant out, or export it again "
            f"with --quant {options.quant}"
        )
    if (options.context or 0) > model_info.context:
        raise SettingError(
            f"context is {options.context}, but {path.name} was exported for {model_info.context} "
            "tokens; ask for at most that, or export it again with a larger --context"
        )
    model_info = dataclasses.replace(model_info, context=options.context or model_info.context)
    backend = ExportedBackend(program, _notes(program, options), mapped)
    return dataclasses.replace(manifest, model_info=model_info), backend


def _notes(program: Program, options: LoadOptions) -> list[str]:
    off = ["batching (requests take turns)"]
    if "rewinding" in program.lacks:
        off += ["guessing ahead", "the prefix cache"]
    elif "trees" in program.lacks:
        off.append("lookahead")
    notes = [f"off for this file: {', '.join(off)}"]
    if program.most_rows < min(options.prefill_chunk, program.manifest.model_info.context):
        notes.append(f"prefill_chunk is cut to the {program.most_rows} that this file takes")
    if "logits" in program.lacks:
        notes.append("sampling is inside the graph, so its time counts as prefill and decode")
    return notes
