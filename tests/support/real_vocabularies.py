"""The vocabularies and templates in llama.cpp's source."""

import functools

from forerun._formats.gguf import read_gguf
from forerun._text.from_gguf import vocabulary_from_gguf


def _models():
    from benchmarks.ggufs import llama_cpp_source

    return llama_cpp_source() / "models"


def vocabulary_file(name):
    return _models() / f"ggml-vocab-{name}.gguf"


@functools.cache
def real_vocabulary(name):
    """Shared between tests, which must not change it."""
    return vocabulary_from_gguf(read_gguf(vocabulary_file(name)))


def real_template(name):
    if name == "Gemma 4's first":
        return real_vocabulary("gemma-4").templates["default"]
    return (_models() / f"templates/{name}.jinja").read_text()
