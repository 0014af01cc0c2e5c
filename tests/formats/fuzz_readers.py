"""Fuzzes the file readers with atheris, which has to be installed first. Not a pytest module.

    export PYTHONPATH=tests
    python tests/formats/fuzz_readers.py CORPUS -max_total_time=480 -max_len=4096 -timeout=10

An input's first byte chooses the reader, and the rest is the file.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris
from support.mutations import check_tensors, small_gguf, small_safetensors

with atheris.instrument_imports(include=["forerun"]):
    from forerun._errors import ForerunError
    from forerun._formats.files import read_json
    from forerun._formats.gguf import read_gguf
    from forerun._formats.safetensors import INDEX, read_folder, read_header

INDEX_TEXT = json.dumps({"weight_map": {"a": "shard", "b": "shard"}})
PARTS = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
# The file's name, a sound content for it, and its reader.
TARGETS = [
    ("m.gguf", small_gguf(), lambda path: read_gguf(path).tensors),
    (PARTS[0], small_gguf(part=0), lambda path: read_gguf(path).tensors),
    ("m.safetensors", small_safetensors(), read_header),
    (INDEX, INDEX_TEXT.encode(), lambda path: read_folder(path.parent)),
    ("config.json", INDEX_TEXT.encode("utf-16-le"), lambda path: read_json(path) and {}),
]


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (_, content, _) in enumerate(TARGETS):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + content)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, PARTS[1]).write_bytes(small_gguf(part=1))
        Path(scratch, "shard").write_bytes(small_safetensors())

        def one_input(data):
            name, _, read = TARGETS[data[0] % len(TARGETS) if data else 0]
            path, tensors = Path(scratch, name), {}
            path.write_bytes(data[1:])
            with contextlib.suppress(ForerunError):
                tensors = read(path)
            check_tensors(tensors)

        atheris.Setup(sys.argv, one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
