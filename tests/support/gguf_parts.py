"""Rewrites GGUF files with the gguf library: in parts, or with other tensors."""

import gguf


def rewrite_gguf(source, target, convert=None, **options):
    """`convert` gives a tensor's new data and type. The options are the writer's."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, kind = convert(tensor) if convert else (tensor.data, tensor.tensor_type)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def split_gguf(source, target, most_tensors, **options):
    """The parts, in order."""
    rewrite_gguf(source, target, split_max_tensors=most_tensors, **options)
    return sorted(target.parent.glob(f"{target.stem}-*-of-*.gguf"))
