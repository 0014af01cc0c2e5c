"""What a model's card lacks, read without loading the model. It is slow, so for another thread."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun._api.adapter_base import with_base
from forerun._api.opening import equipped, open_checkpoint, open_model, open_vocabulary
from forerun._api.runtime import Runtime
from forerun._api.vision import with_vision
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program, locate_offline, offline
from forerun._models.retrieval import is_encoder, recipe_of
from forerun._settings.options import LoadOptions, resolve_options
from forerun._text.capabilities import text_capabilities
from forerun._text.vocabulary import BrokenTemplate, Vocabulary


class Facts(NamedTuple):
    template: str
    system: str | None  # the model's own, as from a Modelfile
    capabilities: list[str]
    sampling: Mapping[str, Any]  # the model's own defaults
    embedding_size: int | None


def facts_of(runtime: Runtime) -> Facts:
    info = runtime.info
    return _facts(runtime.vocabulary, info.capabilities, runtime.defaults, info.embedding_size)


def read_facts(source: str, options: Mapping[str, Any]) -> Facts:
    """This builds the model's tokenizer."""
    with _located(source, options) as (path, chosen, files):
        if is_program(path):
            vocabulary = open_vocabulary(path, chosen, files)
            return _facts(vocabulary, text_capabilities(vocabulary), {}, None)
        checkpoint, vocabulary = open_model(path, chosen, files)
        checkpoint = equipped(checkpoint, vocabulary, chosen, files)
    recipe = recipe_of(checkpoint)
    size = recipe.embedding_size if recipe else None
    return _facts(vocabulary, text_capabilities(vocabulary, recipe), checkpoint.sampling, size)


def sees(source: str, options: Mapping[str, Any]) -> bool:
    """From headers alone."""
    with _located(source, options) as (path, chosen, files):
        if is_program(path) or is_encoder(checkpoint := open_checkpoint(path, None, files)):
            return False
        return with_vision(checkpoint, chosen, files).network.vision is not None


@contextlib.contextmanager
def _located(
    source: str, options: Mapping[str, Any]
) -> Iterator[tuple[Path, LoadOptions, ModelFiles]]:
    with offline(), ModelFiles() as files:
        given = locate_offline(source), resolve_options(options)
        yield *with_base(source, *given, files, locate_offline), files


def _facts(
    vocabulary: Vocabulary, capabilities: list[str], sampling: Mapping[str, Any], size: int | None
) -> Facts:
    template = vocabulary.templates.get("default", "")
    template = "" if isinstance(template, BrokenTemplate) else template
    return Facts(template, vocabulary.default_system, capabilities, sampling, size)
