"""From a source to an .onnx or .pte file, with its tokenizer beside it."""

import dataclasses
import functools
import importlib
import tempfile
from pathlib import Path
from typing import Any

from forerun._api.adapters import refuse_adapters
from forerun._api.fetching import fetch_whole_model
from forerun._api.opening import open_checkpoint, open_vocabulary, require_language_model
from forerun._backends.native.weights import parameters_by_format
from forerun._errors import ForerunError, SettingError
from forerun._extras import hushed, import_extra
from forerun._formats.atomic import changing, explaining_writes
from forerun._formats.handles import ModelFiles, require_one_version
from forerun._formats.source import weights_beside
from forerun._models.checkpoint import Checkpoint
from forerun._settings.options import LoadOptions
from forerun._text.beside import fingerprint, template_fingerprint, write_beside
from forerun._text.calibration_prompts import calibration_prompts
from forerun._text.markers import all_end_tokens
from forerun._text.vocabulary import Vocabulary

USUAL_CONTEXT = 2048  # less than most models allow, since the whole KV cache is always allocated
_BLOCKS = ("attention", "mlp")
_LEAST_CONTEXT = 8  # room for the examples that are traced


@dataclasses.dataclass(frozen=True)
class Written:
    parameters: dict[str, int]  # in each format
    context: int
    tokenizer: list[Path]


def export_program(
    source: str, target: Path, options: LoadOptions, include_sampler: bool, stages_shown: bool
) -> Written:
    """The target appears whole or not at all, and only after the files beside it."""
    with explaining_writes(target):  # an unwritable path fails now, not after minutes of work
        tempfile.TemporaryFile(dir=target.parent).close()
    if weights_beside(target).exists() and not target.exists():
        raise SettingError(
            f"{weights_beside(target)} may hold the weights of an export that was renamed; "
            "export to another name, or delete it"
        )
    with ModelFiles() as files:
        checkpoint, vocabulary = _open(source, options, files)
        return _export(checkpoint, vocabulary, target, options, include_sampler, stages_shown)


def _export(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    target: Path,
    options: LoadOptions,
    include_sampler: bool,
    stages_shown: bool,
) -> Written:
    network = checkpoint.network
    network.require_blocks(_BLOCKS, f"an export to {target.suffix}", "run it from its own files")
    tokens = vocabulary.tokenizer.get_vocab_size(with_added_tokens=False)
    if tokens > network.info.vocab_size:
        raise SettingError(
            f"the tokenizer has {tokens:,} tokens, but the model only "
            f"{network.info.vocab_size:,}; name the model's own with --tokenizer"
        )
    if options.quant == "auto":
        options = dataclasses.replace(options, quant="none")
    writer = _import_writer(target.suffix.lower())
    from forerun._backends.exported.manifest import Manifest
    from forerun._export.request import ExportRequest
    from forerun._export.weights import Weights, export_formats

    quantise = writer.quantiser(
        network, options, functools.partial(calibration_prompts, vocabulary)
    )
    formats, groups = export_formats(network, options.quant), network.cache_groups
    kv_size = sum(group.layers * group.spec.kv_heads * group.spec.head_dim for group in groups)
    weights = Weights(network, formats, quantise, bool(options.progress))
    require_one_version(network.files)
    manifest = Manifest(
        model_info=network.info,
        quant=options.quant,
        weight_formats=parameters_by_format(formats),
        cache_bytes=4 * 2 * kv_size * network.context,  # keys and values, in float32
        end_tokens=frozenset(all_end_tokens(vocabulary, checkpoint.end_tokens)),
        sampling=checkpoint.sampling,
        tokenizer=fingerprint(vocabulary),
        chat_template=template_fingerprint(vocabulary),
    )
    start = vocabulary.named_tokens.get("bos_token")
    with explaining_writes(target), changing() as changes:
        request = ExportRequest(
            target=target,
            network=network,
            weights=weights,
            manifest=manifest,
            start_token=vocabulary.tokenizer.token_to_id(start) if start else None,
            include_sampler=include_sampler,
            stages_shown=stages_shown,
            stand_in=changes.stand_in,
        )
        _write(writer, request)
        beside = write_beside(target, vocabulary, changes)
        changes.delete(weights_beside(target))  # an older export's
    return Written(manifest.weight_formats, network.context, beside)


def _open(source: str, options: LoadOptions, files: ModelFiles) -> tuple[Checkpoint, Vocabulary]:
    if (options.context or _LEAST_CONTEXT) < _LEAST_CONTEXT:
        raise SettingError(
            f"context is {options.context}; an export needs at least {_LEAST_CONTEXT}"
        )
    path = fetch_whole_model(source, options)
    with files.together():
        checkpoint = open_checkpoint(path, options.context, files)
        require_language_model(checkpoint, "an export")
        refuse_adapters(checkpoint, options, "an export")
        if not options.context and checkpoint.network.context > USUAL_CONTEXT:
            checkpoint = open_checkpoint(path, USUAL_CONTEXT, files)
        return checkpoint, open_vocabulary(checkpoint.files, options, files)


def _import_writer(ending: str) -> Any:
    """A module with `quantiser` and `write`."""
    from forerun._backends.exported.executorch import import_executorch

    purpose = f"exporting to {ending}"
    if ending == ".pte":
        import_executorch(purpose)
    else:
        for module in "torch", "onnx", "onnxscript":
            import_extra(module, "onnx,torch", purpose)
    with hushed():
        return importlib.import_module(
            f"forerun._export.{'executorch' if ending == '.pte' else 'onnx'}"
        )


def _write(writer: Any, request: Any) -> None:
    try:
        writer.write(request)
    except (ForerunError, OSError, MemoryError):
        raise
    except Exception as error:  # the tracers' errors are pages long
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ForerunError(
            f"cannot export to {request.target}: {type(error).__name__}: {cause}"
        ) from error
