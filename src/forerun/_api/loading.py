"""From a source and options to a model."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, cast

from forerun._api.adapters import AdapterChoice
from forerun._api.fetching import Check, fetch_with_base, require_readable
from forerun._api.forecast import forecast_with_head
from forerun._api.heads import Heads, asked_head
from forerun._api.memory import MAIN_MEMORY, Fit, crowding, enter_in_ledger
from forerun._api.model import Model
from forerun._api.opening import equipped, open_drafts, open_model, open_vocabulary
from forerun._api.runtime import Runtime
from forerun._api.vision import attempt_with_vision
from forerun._backends.choose import open_backends
from forerun._backends.native.backend import NativeBackend
from forerun._backends.protocol import Backend, Capabilities, HeadBackend
from forerun._engine.engine import Engine
from forerun._engine.loop import Loop
from forerun._engine.pictures import PictureEncoder
from forerun._errors import ModelError, OutOfMemory, SettingError
from forerun._formats.handles import ModelFiles, Touched, require_one_version
from forerun._formats.source import is_program
from forerun._machine import usable_memory
from forerun._models.adapter import Adapter
from forerun._models.checkpoint import Checkpoint
from forerun._models.network import ModelInfo, Network, files_of
from forerun._models.retrieval import recipe_of, unable
from forerun._progress import wanted
from forerun._results import Info
from forerun._settings.fields import SOURCE
from forerun._settings.options import (
    DEFAULT_MODEL,
    LoadOptions,
    Options,
    Source,
    resolve_options,
    torch_only,
)
from forerun._speculate.draft_model import DraftModel
from forerun._speculate.head_runner import HeadRunner
from forerun._speculate.speculator import Speculator
from forerun._text.beside import template_fingerprint
from forerun._text.calibration_prompts import calibration_prompts
from forerun._text.capabilities import text_capabilities
from forerun._text.markers import all_end_tokens
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

if TYPE_CHECKING:
    from forerun._api.retrieval import OpenEncoder
    from forerun._models.retrieval.recipe import Recipe
    from forerun._models.retrieval.vectors import Readout

_ENCODER_ROWS = 512  # in a pass, unless prefill_chunk is given. Texts are never split to fill one


class Parts(NamedTuple):
    model_info: ModelInfo
    vocabulary: Vocabulary
    end_tokens: Set[int]
    sampling: Mapping[str, Any]  # the generation settings that the model's makers chose
    drafts: list[Network]  # none, or one
    backends: list[Backend]  # the model's, then the draft model's
    longest_context: int  # that the context option may ask for
    suppressed: Set[int] = frozenset()
    adapters: Sequence[Adapter] = ()
    recipe: "Recipe | None" = None  # if it also embeds or reranks
    readout: "Readout | None" = None


def load(source: Source = DEFAULT_MODEL, **options: Unpack[Options]) -> Model:
    """Loads a model, downloading it first if need be.

    `source` is a Hugging Face name, `name:file.gguf`, `name:Q4_K_M`, `name@revision`, a folder, a
    file that ends in .gguf, .onnx or .pte, `ollama:name:tag`, or a local model's short name.
    """
    return load_checked(source, options, require_loadable)


def load_checked(source: Source, options: Mapping[str, Any], check: Check) -> Model:
    """`check` decides whether a download is worth it, and so should end in `require_loadable`."""
    began = time.perf_counter()
    name, chosen = SOURCE.check("source", source), resolve_options(options)
    chosen = dataclasses.replace(chosen, progress=wanted(chosen.progress))
    path, chosen = fetch_with_base(name, chosen, check)
    try:
        parts = _parts(name, path, chosen)
    except Touched:
        parts = _parts(name, path, chosen)
    if not isinstance(parts, Parts):
        rows = chosen.prefill_chunk if options.get("prefill_chunk") else _ENCODER_ROWS
        runtime = _encoder_runtime(name, parts, chosen, rows)
    else:
        runtime = _language_runtime(name, parts, chosen, bool(options.get("prefix_cache")))
    return Model(dataclasses.replace(runtime, load_ms=1000 * (time.perf_counter() - began)))


def _language_runtime(
    name: str, parts: Parts, chosen: LoadOptions, asked_for_prefixes: bool
) -> Runtime:
    model_info, backends, capabilities = (
        parts.model_info,
        parts.backends,
        parts.backends[0].capabilities,
    )
    if asked_for_prefixes and (why := capabilities.lacks.get("rewinding")):
        raise SettingError(f"prefix_cache cannot be used: {why}")
    draft_model = None
    if parts.drafts:
        small = parts.drafts[0].info
        shared_ids = min(model_info.vocab_size, small.vocab_size)
        draft_model = DraftModel(backends[1], shared_ids, small.context, chosen.prefill_chunk)
        enter_in_ledger(str(chosen.draft_model), backends[1].capabilities, draft_model.cache)
    head = None
    if capabilities.draft_head:
        head = HeadRunner(cast(HeadBackend, backends[0]), capabilities.short_list)
    speculator = Speculator(draft_model, capabilities, head)
    vision = backends[0].vision if isinstance(backends[0], NativeBackend) else None
    sizes = model_info.context, chosen.prefill_chunk, chosen.disk_cache_bytes
    loop = Loop(backends[0], speculator, *sizes, PictureEncoder(*vision) if vision else None)
    if loop.disk:
        capabilities.notes.extend(loop.disk.notes)
    enter_in_ledger(name, capabilities, loop.cache)
    runtime = Runtime(
        engine=Engine(loop, backends),
        info=describe(
            name, model_info, _beside_others(capabilities), parts.vocabulary, parts.recipe
        ),
        options=chosen,
        vocabulary=parts.vocabulary,
        end_tokens=all_end_tokens(parts.vocabulary, parts.end_tokens),
        suppressed=parts.suppressed,
        defaults={"accumulate_tokens": capabilities.accumulate_tokens, **parts.sampling},
        cache_tokens=capabilities.cache.tokens,
        longest_context=parts.longest_context,
        needs_checkpoints=loop.cache.needs_checkpoints,
        lacks=capabilities.lacks,
        adapters=AdapterChoice(parts.adapters),
    )
    return _with_retriever(runtime, parts.recipe, parts.readout)


def _encoder_runtime(name: str, opened: "OpenEncoder", chosen: LoadOptions, rows: int) -> Runtime:
    network, recipe = opened.checkpoint.network, recipe_of(opened.checkpoint)
    enter_in_ledger(name, opened.capabilities, opened.encoder)
    capabilities = _beside_others(opened.capabilities)
    runtime = Runtime(
        engine=opened.engine(rows, chosen.max_batch),
        info=describe(name, network.info, capabilities, opened.vocabulary, recipe),
        options=chosen,
        vocabulary=opened.vocabulary,
        end_tokens=frozenset(),
        suppressed=frozenset(),
        defaults={},
        cache_tokens=network.context,
        longest_context=network.config.contexts[1],
        needs_checkpoints=False,
        lacks={},
        adapters=AdapterChoice(),
    )
    return _with_retriever(runtime, recipe, None)


def _with_retriever(
    runtime: Runtime, recipe: "Recipe | None", readout: "Readout | None"
) -> Runtime:
    if not recipe:
        return runtime
    from forerun._api.retrieval import retriever

    made = retriever(recipe, runtime.vocabulary, runtime.room, runtime.longest_context, readout)
    return dataclasses.replace(runtime, retriever=made)


def _beside_others(capabilities: Capabilities) -> Capabilities:
    note = capabilities.device in MAIN_MEMORY and crowding(usable_memory())
    notes = [*capabilities.notes, note] if note else capabilities.notes
    return dataclasses.replace(capabilities, notes=notes)


def require_loadable(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> None:
    """Raises what loading would, from headers alone."""
    if is_program(path):
        _refuse_head(options)
        require_readable(name, path, options, files)
        return
    checkpoint, vocabulary = open_model(path, options, files)
    checkpoint = equipped(checkpoint, vocabulary, options, files)
    drafts = open_drafts(name, vocabulary, options, files)

    def require_room(seeing: Checkpoint) -> None:
        heads = Heads(seeing, vocabulary, options, files)
        if shortage := forecast_with_head(name, heads, drafts, usable_memory()).shortage:
            raise shortage

    attempt_with_vision(checkpoint, vocabulary, options, require_room)


def _parts(name: str, path: Path, options: LoadOptions) -> "Parts | OpenEncoder":
    read = program_parts if is_program(path) else _checkpoint_parts
    with ModelFiles() as files:
        return read(name, path, options, files)


def _checkpoint_parts(
    name: str, path: Path, options: LoadOptions, files: ModelFiles
) -> "Parts | OpenEncoder":
    checkpoint, vocabulary = open_model(path, options, files)
    checkpoint = equipped(checkpoint, vocabulary, options, files)
    recipe, readout = recipe_of(checkpoint), None
    if recipe:
        from forerun._api.retrieval import open_encoder, open_readout  # NumPy is slow to import

        if recipe.bidirectional:
            return open_encoder(name, checkpoint, recipe, vocabulary, options)
        try:
            readout = open_readout(checkpoint.network, recipe, vocabulary, options)
        except ModelError as error:
            if not recipe.writes or isinstance(error, Touched):
                raise
            checkpoint, recipe = unable(checkpoint, error), None
    network, drafts = checkpoint.network, open_drafts(name, vocabulary, options, files)

    def open_with_head(seeing: Checkpoint) -> tuple[list[Backend], list[str]]:
        return Heads(seeing, vocabulary, options, files).attempt(
            lambda headed: _open_backends(name, [headed, *drafts], vocabulary, options)
        )

    backends, notes = attempt_with_vision(checkpoint, vocabulary, options, open_with_head)
    backends[0].capabilities.notes.extend(notes)
    end_tokens, sampling = checkpoint.end_tokens, checkpoint.sampling
    longest, info = network.config.contexts[1], network.info
    suppressed = {token for token in checkpoint.suppressed if 0 <= token < info.vocab_size}
    parts = Parts(info, vocabulary, end_tokens, sampling, drafts, backends, longest, suppressed)
    return parts._replace(adapters=network.adapters, recipe=recipe, readout=readout)


def program_parts(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> Parts:
    from forerun._backends.exported.opening import open_program  # NumPy is slow to import

    _refuse_head(options)
    with files.together():
        manifest, backend = open_program(path, options, files)
        vocabulary = open_vocabulary(path, options, files, manifest.tokenizer)
    end_tokens = manifest.end_tokens
    if not manifest.tokenizer:
        # By default export_llm writes Llama's end tokens, which in other models are plain text.
        end_tokens &= frozenset(vocabulary.tokenizer.get_added_tokens_decoder())
    if manifest.chat_template and not options.tokenizer:
        _check_template(path, vocabulary, manifest.chat_template, backend.capabilities.notes)
    if options.draft_model and (why := backend.capabilities.lacks.get("rewinding")):
        raise SettingError(f"draft_model cannot be used: {why}")
    drafts, backends = open_drafts(name, vocabulary, options, files), list[Backend]([backend])
    if drafts:
        backends += _open_backends(None, drafts, vocabulary, options)
    sampling, longest = manifest.sampling, backend.capabilities.cache.tokens
    return Parts(manifest.model_info, vocabulary, end_tokens, sampling, drafts, backends, longest)


def _refuse_head(options: LoadOptions) -> None:
    if asked_head(options):
        raise SettingError(
            "draft_head cannot be used: an exported program gives no hidden states; leave it out, "
            "or load the model that the program came from"
        )


def _check_template(path: Path, vocabulary: Vocabulary, expected: str, notes: list[str]) -> None:
    """A template that differs from the exported one is still used: the edit may be deliberate."""
    if not vocabulary.templates:
        missing = f"the chat_template.jinja that was exported with {path.name} is not beside it"
        vocabulary.templates = {"default": BrokenTemplate(missing)}
    elif template_fingerprint(vocabulary) != expected:
        notes.append("the chat template or tokenizer_config.json beside it is not as exported")


def _open_backends(
    name: str | None, networks: list[Network], vocabulary: Vocabulary, options: LoadOptions
) -> list[Backend]:
    """`name` is None if the only network is the draft model of an exported program."""
    prompts = functools.cache(functools.partial(calibration_prompts, vocabulary))
    fit = Fit(networks, prompts, usable_memory())

    def require_room(notes: list[str]) -> None:
        if name:
            problem = fit.shortage(name, options.quant)
        else:
            problem = fit.shortage_of_draft(str(options.draft_model), options.quant)
        if problem:
            raise ModelError(problem + "".join(f" ({note})" for note in notes))

    try:
        backends = open_backends(networks, options, prompts, require_room)
    except OutOfMemory as error:
        if not (name and torch_only(options)):
            raise
        raise OutOfMemory(f"{error}{fit.instead_of_torch(options)}") from None
    for network in networks:
        require_one_version(network.files)
        for part in network.draft_head, network.vision, *network.adapters:
            if part:
                require_one_version(files_of(part.weights))
    return backends


def describe(
    name: str,
    model_info: ModelInfo,
    capabilities: Capabilities,
    vocabulary: Vocabulary,
    recipe: "Recipe | None" = None,
) -> Info:
    cache_tokens, notes = capabilities.cache.tokens, list(capabilities.notes)
    if capabilities.cache.groups and cache_tokens < model_info.context:
        notes.append(f"cache_bytes holds only {cache_tokens} tokens of the context")
    return Info(
        source=name,
        family=model_info.family,
        parameters=model_info.parameters,
        vocabulary=model_info.vocab_size,
        context=model_info.context,
        weight_formats=capabilities.weight_formats,
        weight_bytes=capabilities.weight_bytes,
        cache_bytes=capabilities.cache.budget,
        kv_cache=capabilities.kv_cache,
        backend=capabilities.name,
        device=capabilities.device,
        instruction_set=capabilities.instruction_set,
        threads=capabilities.threads,
        reproducible=capabilities.reproducible,
        draft_head=capabilities.draft_head,
        capabilities=text_capabilities(vocabulary, recipe),
        lora=capabilities.lora,
        embedding_size=recipe.embedding_size if recipe else None,
        notes=notes,
    )
