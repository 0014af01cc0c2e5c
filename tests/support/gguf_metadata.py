"""Writes metadata and tensors of any family with the gguf library."""

import gguf
import numpy as np

from forerun._models.from_folder import open_folder
from forerun._models.to_gguf import gguf_metadata, gguf_tensors, gguf_vectors
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.to_gguf import tokenizer_metadata


def write_values(path, architecture, metadata, tensors=None):
    writer, types = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
    for key, value in metadata.items():
        unsigned = type(value) is int and value >= 0
        writer.add_key_value(key, value, types.UINT32 if unsigned else types.get_type(value))
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_contents(folder):
    """The arguments of write_values for a model's folder, as the docstrings in to_gguf.py say."""
    checkpoint = open_folder(folder, None)
    architecture, metadata = gguf_metadata(checkpoint)
    rows = checkpoint.network.config.vocab_size
    metadata |= tokenizer_metadata(vocabulary_from_folder(folder), rows, checkpoint.end_tokens)
    tensors = gguf_vectors(checkpoint)
    for name, weights, heads in gguf_tensors(checkpoint):
        x = np.concatenate([weight.floats() for weight in weights])
        if heads:
            x = x.reshape(heads, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        tensors[name] = x
    return architecture, metadata, tensors
