"""The few facts that a list of models shows, read quickly: offline, and from headers alone."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from forerun._api.adapter_base import with_base
from forerun._api.heads import Heads
from forerun._api.opening import equipped, open_checkpoint, require_vocabulary
from forerun._backends.choose import choose_backend
from forerun._backends.native.backend import plan_capabilities
from forerun._backends.protocol import Capabilities
from forerun._formats.gguf import GgufFile
from forerun._formats.handles import ModelFiles, stamp_at
from forerun._formats.source import is_program, locate_offline, offline, weights_beside
from forerun._machine import usable_memory
from forerun._models.checkpoint import Checkpoint
from forerun._models.network import Network
from forerun._models.retrieval import is_encoder, recipe_of
from forerun._settings.options import LoadOptions, resolve_options

# The values of general.file_type that name a mixture of tensor types.
# fmt: off
_MIXTURES = {
    10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 21: "Q2_K_S", 22: "IQ3_XS", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M",
    2: "Q4_0", 3: "Q4_1", 8: "Q5_0", 9: "Q5_1", 25: "IQ4_NL", 30: "IQ4_XS",
}
# fmt: on


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelCard:
    path: Path  # its folder, or the first file of its weights
    family: str
    parameters: int
    context: int
    cache_tokens: int
    weight_bytes: int  # as the backend would hold them, with the draft head and the draft model
    stored_format: str  # such as "Q4_K_M" or "BF16"
    file_bytes: int
    modified: float  # the latest mtime of its weights
    is_gguf: bool
    writes: bool = True  # it generates text
    retrieval: str | None = None  # "embedding" or "rerank", if it does either
    # If it would run on a GPU that held no other model of this process: the least that it needs
    # there, and how much would be free.
    gpu_bytes: int = 0
    gpu_room: int = 0


class _Plan(NamedTuple):
    each: list[Capabilities]  # of the model, then of its draft model
    gpu_bytes: int = 0
    gpu_room: int = 0


def model_card(source: str, options: Mapping[str, object]) -> ModelCard:
    """Raises ModelError if it is not on this machine, cannot run, or is only a draft head.

    Whether it fits in memory is left to the caller.
    """
    chosen, path = resolve_options(options), locate_offline(source)
    with offline(), ModelFiles() as files:
        path, chosen = with_base(source, path, chosen, files, locate_offline)
        drafts = []
        if chosen.draft_model:
            drafts.append(open_checkpoint(locate_offline(chosen.draft_model), None, files).network)
        if is_program(path):
            draft_bytes = _plan(drafts, chosen).each[0].weight_bytes if drafts else 0
            return _of_program(path.absolute(), chosen, draft_bytes, files)
        checkpoint = equipped(open_checkpoint(path, chosen.context, files), None, chosen, files)
        if not chosen.tokenizer:
            require_vocabulary(checkpoint, files)
        if is_encoder(checkpoint):
            from forerun._api.encoder_plan import forecast_encoder

            plan = _Plan([forecast_encoder(source, checkpoint, chosen, usable_memory())[0]])
        else:
            heads = Heads(checkpoint, None, chosen, files)
            plan, _ = heads.attempt(lambda each: _plan([each, *drafts], chosen))
    recipe = recipe_of(checkpoint)
    own, info, held = checkpoint.files, checkpoint.network.info, checkpoint.network.files
    return ModelCard(
        path=(own.path if isinstance(own, GgufFile) else own).absolute(),
        family=info.family,
        parameters=info.parameters,
        context=info.context,
        cache_tokens=info.context if is_encoder(checkpoint) else plan.each[0].cache.tokens,
        weight_bytes=sum(each.weight_bytes for each in plan.each),
        stored_format=_stored_format(checkpoint),
        file_bytes=sum(file.size for file in held),
        modified=max(file.stamp.modified for file in held) / 1e9,
        is_gguf=isinstance(own, GgufFile),
        writes=recipe.writes if recipe else True,
        retrieval=recipe.use if recipe else None,
        gpu_bytes=plan.gpu_bytes,
        gpu_room=plan.gpu_room,
    )


def _plan(networks: list[Network], options: LoadOptions) -> _Plan:
    """A card outlasts the models that are loaded now, so their memory counts as free."""
    if not (opener := choose_backend(networks, options, alone=True).torch):
        return _Plan([plan_capabilities(each, options, usable_memory()) for each in networks])
    each, plan = [part.capabilities for part in opener.plan.parts], opener.plan
    return _Plan(each) if opener.name == "cpu" else _Plan(each, plan.needed, plan.free)


def _stored_format(checkpoint: Checkpoint) -> str:
    if isinstance(checkpoint.files, GgufFile):
        with contextlib.suppress(KeyError, TypeError):
            return _MIXTURES[checkpoint.files.metadata["general.file_type"]]
    stored: Counter[str] = Counter()
    for weight in checkpoint.network.weights:
        stored[weight.stored.type] += weight.size
    return stored.most_common(1)[0][0]


def _of_program(path: Path, options: LoadOptions, draft_bytes: int, files: ModelFiles) -> ModelCard:
    """An exported program does get loaded, since only its runtime can read it."""
    from forerun._backends.exported.opening import open_program  # NumPy is slow to import

    with files.together():
        manifest, backend = open_program(path, options, files)
    info, plan = manifest.model_info, backend.capabilities
    stamps = [stamp for file in (path, weights_beside(path)) if (stamp := stamp_at(file))]
    formats = plan.weight_formats
    return ModelCard(
        path=path,
        family=info.family,
        parameters=info.parameters,
        context=info.context,
        cache_tokens=plan.cache.tokens,
        weight_bytes=plan.weight_bytes + draft_bytes,
        stored_format=max(formats, key=formats.__getitem__, default="").upper(),
        file_bytes=sum(stamp.size for stamp in stamps),
        modified=max(stamp.modified for stamp in stamps) / 1e9,
        is_gguf=False,
    )
