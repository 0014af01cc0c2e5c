"""Writes a model as a standard GGUF file, with the same weights that the native backend runs."""

import contextlib
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from forerun._api.adapters import refuse_adapters
from forerun._api.fetching import fetch_whole_model
from forerun._api.opening import open_model, require_language_model
from forerun._backends.native.backend import pack_weights
from forerun._backends.native.packing import is_exact
from forerun._backends.native.threads import start_threads
from forerun._backends.native.unpacking import ggml_rows
from forerun._backends.native.weights import PackedWeights, choose_formats
from forerun._errors import SettingError
from forerun._formats.atomic import explaining_writes, replacing
from forerun._formats.handles import ModelFiles, require_one_version, stamp_at
from forerun._formats.tensors import stored_bytes
from forerun._models.retrieval.to_gguf import retrieval_metadata
from forerun._models.to_gguf import GgufTensor, gguf_metadata, gguf_tensors, gguf_vectors
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._progress import progress_bar
from forerun._settings.options import LoadOptions
from forerun._text.calibration_prompts import calibration_prompts
from forerun._text.to_gguf import tokenizer_metadata

_ROUNDED_TYPES = {Format.q4: "Q4_0", Format.q8: "Q8_0"}
_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


class Written(NamedTuple):
    parameters: dict[str, int]  # how many went into each type
    notes: list[str]


class _Data(np.ndarray[Any, Any]):
    """A contiguous array for the GGUF writer. NumPy's `tofile` does not say why a write failed."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.data)


def export_gguf(source: str, target: Path, options: LoadOptions) -> Written:
    """The target appears whole or not at all."""
    with ModelFiles() as files:
        return _export(source, target, options, files)


def _export(source: str, target: Path, options: LoadOptions, files: ModelFiles) -> Written:
    path = fetch_whole_model(source, options)
    checkpoint, vocabulary = open_model(path, options, files)
    require_language_model(checkpoint, "an export")
    refuse_adapters(checkpoint, options, "an export")
    network, existing = checkpoint.network, stamp_at(target)
    if existing and any(existing.same_file(file.stamp) for file in network.files):
        raise SettingError(f"{target} is the model itself; write to another file")
    architecture, metadata = gguf_metadata(checkpoint)
    metadata |= tokenizer_metadata(vocabulary, network.config.vocab_size, checkpoint.end_tokens)
    name = Path(source).name
    retrieval, notes = retrieval_metadata(checkpoint, name)
    metadata |= retrieval
    tensors, vectors = gguf_tensors(checkpoint), gguf_vectors(checkpoint)
    formats = choose_formats(network, options.quant)
    types = {weight: _type_for(weight, format) for weight, format in formats.items()}
    parameters: Counter[str] = Counter()
    for weight, type in types.items():
        parameters[type] += weight.size

    # Open the target first, so that an unwritable path fails before minutes of calibration.
    with (
        explaining_writes(target),
        replacing(target) as partial,
        contextlib.closing(gguf.GGUFWriter(partial, architecture)) as writer,
    ):
        packed = None
        if any(types[weight] not in ("F32", weight.stored.type) for weight in types):
            team = start_threads(options.threads)
            packed = pack_weights(network, options, team, lambda: calibration_prompts(vocabulary))
        _add_header(writer, name, metadata, parameters.most_common(1)[0][0])
        for key, values in vectors.items():
            writer.add_tensor_info(key, [len(values)], np.dtype(np.float32), 4 * len(values))
        for tensor in tensors:
            _declare(writer, tensor, types[tensor.weights[0]])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in vectors.values():
            writer.write_tensor_data(np.array(values, np.float32).view(_Data))
        with progress_bar(
            "Writing", len(tensors), shown=bool(options.progress), unit="tensor"
        ) as done:
            for tensor in tensors:
                rows = np.concatenate([_rows(w, types[w], packed) for w in tensor.weights])
                if heads := tensor.interleaved_heads:
                    rows = rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2)
                writer.write_tensor_data(np.ascontiguousarray(rows).view(_Data))
                done(1)
        require_one_version(network.files)
    return Written(dict(parameters.most_common()), notes)


def _type_for(weight: Weight, format: Format) -> str:
    if is_exact(weight, format) and weight.stored.type in gguf.GGMLQuantizationType.__members__:
        return weight.stored.type
    # GGUF has no padding: a row that is not whole blocks stays in floats.
    return _ROUNDED_TYPES.get(format, "F32") if weight.shape[-1] % 32 == 0 else "F32"


def _add_header(writer: gguf.GGUFWriter, name: str, metadata: dict[str, Any], type: str) -> None:
    writer.add_name(name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if type in _FILE_TYPES:
        writer.add_file_type(_FILE_TYPES[type])
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
        )


def _declare(writer: gguf.GGUFWriter, tensor: GgufTensor, type: str) -> None:
    shape = (sum(weight.shape[0] for weight in tensor.weights), *tensor.weights[0].shape[1:])
    size, kind = stored_bytes(type, math.prod(shape)), gguf.GGMLQuantizationType[type]
    writer.add_tensor_info(tensor.name, shape, np.dtype(np.float32), size, raw_dtype=kind)


def _rows(weight: Weight, type: str, packed: PackedWeights | None) -> NDArray[np.uint8]:
    """Shape (rows, bytes in a row); a vector has a row for each item."""
    count = weight.shape[0]
    if type == "F32":
        return weight.floats().reshape(count, -1).view(np.uint8)
    if type == weight.stored.type:
        return np.frombuffer(weight.rows(0, count), np.uint8).reshape(count, -1)
    assert packed
    return ggml_rows(packed.views[weight], packed.formats[weight], *weight.shape)
