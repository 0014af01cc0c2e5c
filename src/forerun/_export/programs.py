"""From a source to an .onnx or .pte file, with its tokenizer beside it."""

import dataclasses
import functools
import importlib
import tempfile
from pathlib import Path

from forerun._api.opening import open_checkpoint, open_vocabulary
from forerun._backends.exported.executorch import import_executorch
from forerun._backends.exported.manifest import Manifest
from forerun._extras import hushed, import_extra
from forerun._formats.atomic import explaining_writes
from forerun._formats.source import locate
from forerun._settings.options import LoadOptions
from forerun._text.beside import fingerprint, write_beside
from forerun._text.openings import openings

USUAL_CONTEXT = 2048  # the cache has this size whatever the text, so not the model's whole length


def export_program(
    source: str, target: Path, options: LoadOptions, include_sampler: bool, stages_shown: bool
) -> tuple[Manifest, Path]:
    """Also returns the tokenizer's folder. The target appears last, whole or not at all."""
    with explaining_writes(target):  # before minutes of work, rather than after
        tempfile.TemporaryFile(dir=target.parent).close()
    path = locate(source, progress=bool(options.progress))
    checkpoint = open_checkpoint(path, options.context)
    if not options.context and checkpoint.network.architecture.context > USUAL_CONTEXT:
        checkpoint = open_checkpoint(path, USUAL_CONTEXT)
    network, vocabulary = checkpoint.network, open_vocabulary(checkpoint.files, options)
    if options.quant == "auto":
        options = dataclasses.replace(options, quant="none")

    purpose = f"exporting to {target.suffix}"
    if target.suffix.lower() == ".pte":
        runtime = "executorch"
        import_executorch(purpose)
    else:
        runtime = "onnx"
        for module in "torch", "onnx", "onnxscript":
            import_extra(module, "onnx,torch", purpose)
    with hushed():
        writer = importlib.import_module(f"forerun._export.{runtime}")
    from forerun._export.weights import Weights, export_formats

    quantise = writer.quantiser(network, options, functools.partial(openings, vocabulary))
    weights = Weights(
        network, export_formats(network, options.quant), quantise, bool(options.progress)
    )
    a = network.architecture
    manifest = Manifest(
        outline=network.outline,
        quant=options.quant,
        weight_formats=weights.parameters_by_format,
        cache_bytes=4 * 2 * a.layers * a.kv_heads * a.context * a.head_dim,
        end_tokens=checkpoint.end_tokens | vocabulary.end_tokens,
        sampling=checkpoint.sampling,
        tokenizer=fingerprint(vocabulary),
    )
    write = writer.build(network, weights, manifest.to_json(), include_sampler, stages_shown)
    with explaining_writes(target):
        folder = write_beside(target, vocabulary)
        write(target)
    return manifest, folder
