"""From a source and options to a model."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Unpack

from forerun._api.memory import shortage
from forerun._api.model import Model
from forerun._api.runtime import Runtime
from forerun._backends.choose import choose_device, open_backends
from forerun._backends.protocol import Traits
from forerun._engine.engine import Engine
from forerun._engine.loop import Loop
from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.source import locate
from forerun._machine import usable_memory
from forerun._models.checkpoint import Checkpoint
from forerun._models.from_folder import open_folder
from forerun._models.from_gguf import open_gguf
from forerun._models.network import Network
from forerun._progress import wanted
from forerun._results import Info
from forerun._settings.fields import SOURCE
from forerun._settings.options import DEFAULT_MODEL, LoadOptions, Options, Source, resolve_options
from forerun._speculate.draft_model import DraftModel
from forerun._speculate.speculator import Speculator
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.from_gguf import vocabulary_from_gguf
from forerun._text.openings import openings
from forerun._text.vocabulary import Vocabulary


def load(source: Source = DEFAULT_MODEL, **options: Unpack[Options]) -> Model:
    """Loads a model, downloading it first if need be.

    `source` is a Hugging Face name, `name:file.gguf`, `name:Q4_K_M`, a folder or a GGUF file.
    """
    began = time.perf_counter()
    name, chosen = SOURCE.check("source", source), resolve_options(options)
    chosen = dataclasses.replace(chosen, progress=wanted(chosen.progress))

    checkpoint, vocabulary, networks = open_model(name, chosen)
    architecture = checkpoint.network.architecture
    problem = shortage(name, networks, chosen.quant, usable_memory())
    if problem and choose_device(chosen)[0] is None:  # the torch backend checks its own device
        raise ModelError(problem)

    backends = open_backends(networks, chosen, functools.partial(openings, vocabulary))
    draft_model = None
    if chosen.draft_model:
        small = networks[1].architecture
        shared_ids = min(architecture.vocabulary, small.vocabulary)
        draft_model = DraftModel(backends[1], shared_ids, small.context, chosen.prefill_chunk)
    loop = Loop(backends[0], Speculator(draft_model), architecture.context, chosen.prefill_chunk)

    traits = backends[0].traits
    return Model(
        Runtime(
            engine=Engine(loop, backends),
            info=describe(name, checkpoint.network, traits),
            options=chosen,
            vocabulary=vocabulary,
            end_tokens=checkpoint.end_tokens | vocabulary.end_tokens,
            defaults={"accumulate_tokens": traits.accumulate_tokens} | checkpoint.sampling,
            cache_tokens=traits.pages * traits.page_tokens,
            load_ms=1000 * (time.perf_counter() - began),
        )
    )


def open_model(name: str, options: LoadOptions) -> tuple[Checkpoint, Vocabulary, list[Network]]:
    """Reads all but the weights. The networks are the model's, then the draft model's if any."""
    checkpoint = open_checkpoint(name, options, options.context)
    vocabulary, networks = open_vocabulary(checkpoint, options), [checkpoint.network]
    if options.draft_model:
        draft = open_checkpoint(options.draft_model, options, None)
        _require_same_vocabulary(
            name, vocabulary, options.draft_model, open_vocabulary(draft, options)
        )
        networks.append(draft.network)
    return checkpoint, vocabulary, networks


def describe(name: str, network: Network, traits: Traits) -> Info:
    architecture = network.architecture
    cache_tokens, notes = traits.pages * traits.page_tokens, list(traits.notes)
    if cache_tokens < architecture.context:
        notes.append(f"cache_bytes holds only {cache_tokens} tokens of the context")
    return Info(
        source=name,
        family=architecture.family,
        parameters=sum(weight.size for weight in network.weights),
        vocabulary=architecture.vocabulary,
        context=architecture.context,
        weight_formats=traits.weight_formats,
        weight_bytes=traits.weight_bytes,
        cache_bytes=traits.pages * traits.page_bytes,
        backend=traits.name,
        device=traits.device,
        instruction_set=traits.instruction_set,
        threads=traits.threads,
        reproducible=traits.reproducible,
        notes=notes,
    )


def open_checkpoint(source: str, options: LoadOptions, context: int | None) -> Checkpoint:
    path = locate(source, progress=bool(options.progress))
    return open_folder(path, context) if path.is_dir() else open_gguf(path, context)


def open_vocabulary(checkpoint: Checkpoint, options: LoadOptions) -> Vocabulary:
    files: Path | GgufFile = checkpoint.files
    if options.tokenizer:
        path = locate(options.tokenizer, progress=bool(options.progress), weights=False)
        files = path if path.is_dir() else read_gguf(path)
    return vocabulary_from_folder(files) if isinstance(files, Path) else vocabulary_from_gguf(files)


def _require_same_vocabulary(
    name: str, own: Vocabulary, draft_name: str, draft: Vocabulary
) -> None:
    # GGUF files fill their spare rows with tokens named [PAD<id>].
    ours, theirs = (
        {(token, id) for token, id in v.tokenizer.get_vocab().items() if token != f"[PAD{id}]"}
        for v in (own, draft)
    )
    if ours != theirs:
        raise ModelError(
            f"the draft model {draft_name} has another vocabulary than {name} "
            f"({len(theirs - ours):,} of its {len(theirs):,} tokens differ); "
            "choose a smaller model with the same tokenizer"
        )
