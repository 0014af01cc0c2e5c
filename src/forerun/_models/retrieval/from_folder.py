"""A checkpoint from a folder that may hold a model for embedding or reranking."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.handles import ModelFiles, Touched
from forerun._formats.partial_snapshots import unfetched_modules
from forerun._formats.safetensors import read_folder
from forerun._formats.tensors import StoredTensor
from forerun._models.checkpoint import Checkpoint, unknown_family
from forerun._models.config import Config
from forerun._models.families import all_families, gemma4, hf_family, reranker_form
from forerun._models.families.encoders import ENCODERS
from forerun._models.family import Family
from forerun._models.finder import Finder
from forerun._models.from_folder import open_folder, read_config
from forerun._models.model_config import checked
from forerun._models.retrieval import (
    BIDIRECTIONAL,
    BY_NAME,
    MODULES,
    folder_names,
    has_classifier,
    is_named_reranker,
    unable,
)
from forerun._models.retrieval.encoder import EncoderFamily, build_encoder
from forerun._models.retrieval.recipe import Dense, Recipe, dense, with_recipe
from forerun._models.retrieval.sentence_files import Module, read_modules, with_inputs, with_modules

Tensors = Mapping[str, StoredTensor]

_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}  # of a norm's tensors


def open_retrieval_folder(folder: Path, context: int | None, files: ModelFiles) -> Checkpoint:
    """A language model stays one, with a note, if its files for retrieval cannot be used."""
    body, path = folder, folder / "config.json"
    if "model_type" not in read_json(path, files, optional=True) and files.exists(folder / MODULES):
        body = read_modules(folder, files)[0].folder
    config = Config(body / "config.json", read_json(body / "config.json", files))
    kind = config.get("model_type")
    if not hf_family(kind) or config.get(BIDIRECTIONAL) is True:
        for encoder in ENCODERS:
            if kind in encoder.family.hf.model_types:
                return _encoder(encoder, config, folder, context, files)
    if isinstance(kind, str) and not hf_family(kind) and kind not in gemma4.ASSISTANT_TYPES:
        known = [*all_families(), *(encoder.family for encoder in ENCODERS)]
        raise unknown_family(config.path, kind, [family.name for family in known])
    checkpoint, writes = _language_model(body, context, files)
    try:
        return _taught(checkpoint, writes, config, folder, files)
    except ModelError as error:
        if not writes or isinstance(error, Touched):
            raise
        return unable(checkpoint, error)


def _encoder(
    encoder: EncoderFamily, config: Config, folder: Path, context: int | None, files: ModelFiles
) -> Checkpoint:
    family, body, notes = encoder.family, config.path.parent, list[str]()
    config = replace(config, values={**family.hf.defaults, **config.values})
    config = replace(config, renamed=family.hf.renamed)
    for key in (*family.hf.refused, "quantization_config"):
        if config.get(key):
            raise config.unsupported(key)
    model, modules = family.hf.read(config), read_modules(folder, files)
    tensors = _with_current_names(read_folder(body, files))
    finder, prefix, must_use = _finder(body, family, tensors, encoder.prefixes)
    size = model.hidden_size
    recipe = Recipe(use="embedding", hidden_size=size, bidirectional=True, pooling=("mean",))
    if modules[1:]:
        recipe = with_modules(recipe, folder, modules[1:], files)
    elif has_classifier(config):
        if not encoder.classifier:
            raise config.unsupported(f"a classifier on a {family.name} model")
        names = {role: name.format(prefix) for role, name in encoder.classifier.items()}
        head = Finder(body, tensors, [names])
        layers = dense(head, "pooler", (size, size), True, "tanh"), _classifier(head, size)
        recipe = replace(recipe, use="rerank", pooling=("cls",), layers=layers)
    elif remedy := unfetched_modules(folder):
        raise ModelError(f"{folder} does not say how it pools: {remedy}")
    else:
        notes.append(
            f"it has no {MODULES} that says how to pool, so a vector is the mean of a text's "
            "tokens and is not normalised"
        )
    recipe = with_inputs(recipe, folder, body, files, notes)
    network = build_encoder(family.name, model, context, finder, recipe)
    finder.require_used(network.weights, must_use, f"a {family.name} model")
    checkpoint = Checkpoint(family, network, body, frozenset(), {}, frozenset(), tensors)
    return with_recipe(checkpoint, recipe, notes)


def _language_model(body: Path, context: int | None, files: ModelFiles) -> tuple[Checkpoint, bool]:
    """Also says whether it has a head. One that was saved only to embed or to score may not."""
    family, config = read_config(body / "config.json", files)
    model, tensors = checked(family.hf.read(config), config), read_folder(body, files)
    if model.tied_head or any(name.endswith("lm_head.weight") for name in tensors):
        return open_folder(body, context, files), True
    finder, _, must_use = _finder(body, family, tensors, ("model.", "", "model.language_model."))
    model = replace(model, tied_head=True)
    network = finder.network(family.name, model, model.choose_context(context), must_use)
    return Checkpoint(family, network, body, frozenset(), {}, frozenset(), tensors), False


def _taught(
    checkpoint: Checkpoint, writes: bool, config: Config, folder: Path, files: ModelFiles
) -> Checkpoint:
    """With the recipe of a language model that was taught to embed or to rerank."""
    body, size = config.path.parent, checkpoint.network.config.hidden_size
    recipe = Recipe(use="embedding", hidden_size=size, writes=writes, pooling=("lasttoken",))
    modules: list[Module] = read_modules(folder, files)[1:]
    form, notes = reranker_form(checkpoint.family), list[str]()
    if modules:
        recipe = with_modules(recipe, folder, modules, files)
    elif has_classifier(config):
        head = Finder(body, checkpoint.tensors, [{"classifier": "score"}])
        recipe = replace(recipe, use="rerank", layers=(_classifier(head, size),))
    elif form and is_named_reranker(checkpoint.family, folder_names(config, files)):
        recipe = replace(recipe, use="rerank", answers=form.answers)
        notes.append(BY_NAME)
    elif writes:
        return checkpoint
    if recipe.answers and not writes:
        raise ModelError(f"{body} has no lm_head, whose logits are its scores; download it again")
    recipe = with_inputs(recipe, folder, body, files, notes)
    if recipe.use == "rerank" and form:
        recipe = replace(recipe, pair_template=form.template)
    if recipe.use == "rerank" and not (form or recipe.messages):
        raise config.unsupported("a reranker whose files do not give its prompt")
    return with_recipe(checkpoint, recipe, notes)


def _classifier(finder: Finder, size: int) -> Dense:
    name = finder.names[0]["classifier"]
    stored = finder.tensors.get(f"{name}.weight")
    if stored and len(stored.shape) == 2 and stored.shape[0] != 1:
        raise ModelError(
            f"{finder.place} is a classifier with {stored.shape[0]} labels, which is not "
            "supported; use a reranker, which gives one score"
        )
    return dense(finder, "classifier", (1, size), f"{name}.bias" in finder.tensors)


def _finder(
    folder: Path, family: Family, tensors: Tensors, prefixes: tuple[str, ...]
) -> tuple[Finder, str, list[str]]:
    """With the prefix that the file uses, and the tensors that some layer has to use."""
    form = family.hf
    table = f"{form.tensors['embedding']}.weight"
    prefix = next((each for each in prefixes if each + table in tensors), prefixes[0])
    names = [
        {role: prefix + name for role, name in each.items()}
        for each in (form.tensors, *form.other_tensors)
    ]
    layers = tuple({n.partition("{}")[0] for each in names for n in each.values() if "{}" in n})
    must_use = [n for n in tensors if n.startswith(layers) and not n.endswith(".inv_freq")]
    norms = (role for role in names[0] if role.endswith("norm") and role not in form.plain_norms)
    addends = dict.fromkeys(norms, form.norm_addend)
    return Finder(folder, tensors, names, norm_addends=addends), prefix, must_use


def _with_current_names(tensors: Tensors) -> Tensors:
    def current(name: str) -> str:
        return re.sub(r"(?<=\.)(gamma|beta)$", lambda old: _OLD_ENDINGS[old[0]], name)

    return {current(name): replace(each, name=current(name)) for name, each in tensors.items()}
