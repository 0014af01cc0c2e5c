"""What a GGUF file says of embedding and reranking."""

from collections.abc import Callable
from dataclasses import replace

from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile
from forerun._models.checkpoint import Checkpoint
from forerun._models.config import Config
from forerun._models.families import reranker_form
from forerun._models.families.encoders import ENCODERS
from forerun._models.family import GGUF_FUSED_QKV, GgufHeader
from forerun._models.finder import Finder
from forerun._models.retrieval import (
    BY_NAME,
    CLASSIFIER_TENSOR,
    gguf_names,
    is_named_reranker,
    unable,
)
from forerun._models.retrieval.encoder import EncoderFamily, build_encoder
from forerun._models.retrieval.recipe import Pooling, Recipe, dense, with_recipe

POOLING: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
# The layers after the pooling, in their order.
_RANKING = {"pooler": "cls", "classifier": "cls.output"}
_EMBEDDING = {"dense.0": "dense_2", "dense.1": "dense_3"}
_TEMPLATE = "tokenizer.chat_template.rerank"


def retrieval_checkpoint(
    file: GgufFile,
    context: int | None,
    language_model: Callable[[GgufFile, int | None], Checkpoint],
) -> Checkpoint:
    """`language_model` opens any file that is not an encoder's."""
    for encoder in ENCODERS:
        if file.metadata.get("general.architecture") == encoder.family.gguf.architecture:
            return _encoder(encoder, file, context)
    after = tuple(f"{name}." for name in (_RANKING | _EMBEDDING).values())
    body = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(after)}
    checkpoint = language_model(GgufFile(file.path, file.metadata, body), context)
    # The converter leaves a reranker's own head out, and then the file looks as if it were tied.
    writes = len(body) == len(file.tensors)
    try:
        return _taught(checkpoint, writes, file)
    except ModelError as error:
        if not writes:
            raise
        return unable(checkpoint, error)


def _taught(checkpoint: Checkpoint, writes: bool, file: GgufFile) -> Checkpoint:
    """With the recipe of a language model that was taught to embed or to rerank."""
    size, form = checkpoint.network.config.hidden_size, reranker_form(checkpoint.family)
    recipe = Recipe(use="embedding", hidden_size=size, writes=writes, pooling=("lasttoken",))
    config, notes = Config(file.path, file.metadata), list[str]()
    if form and writes and is_named_reranker(checkpoint.family, gguf_names(file)):
        recipe, notes = replace(recipe, use="rerank", answers=form.answers), [BY_NAME]
    else:
        recipe = _read(recipe, file, notes)
    if recipe.use == "rerank":
        template = config.text(_TEMPLATE, form.template if form else "")
        if not ("{query}" in template and "{document}" in template):
            raise config.invalid(_TEMPLATE, "a text with {query} and {document}")
        recipe = replace(recipe, pair_template=template)
    elif recipe.pooling == ("lasttoken",) and not config.flag("tokenizer.ggml.add_eos_token"):
        notes.append(
            "its file puts no end token after a text; if the original model does, write that "
            "token at the end of each text"
        )
    return with_recipe(checkpoint, recipe, notes)


def _encoder(encoder: EncoderFamily, file: GgufFile, context: int | None) -> Checkpoint:
    family, config, notes = encoder.family, _own(file), list[str]()
    if config.get("attention.max_alibi_bias"):
        raise config.unsupported("attention.max_alibi_bias")
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    model = family.gguf.read(GgufHeader(config, shapes, {}))
    size = model.hidden_size
    recipe = Recipe(use="embedding", hidden_size=size, bidirectional=True, pooling=("cls",))
    recipe = _read(recipe, file, notes)
    lost = "its converter left out the {}, so its {} are not the original model's; use {}"
    if recipe.use == "rerank" and len(recipe.layers) == 1:
        notes.append(lost.format("pooler", "scores", "the safetensors"))
    if encoder.gguf_dense and not recipe.layers:
        notes.append(lost.format("dense layers", "vectors", "a file that has them"))
    finder = Finder(file.path, file.tensors, (family.gguf.tensors, GGUF_FUSED_QKV))
    network = build_encoder(family.name, model, context, finder, recipe)
    must_use = file.tensors.keys() - {"output.weight"}
    finder.require_used(network.weights, must_use, f"a {family.name} model")
    checkpoint = Checkpoint(family, network, file, frozenset(), {}, frozenset(), file.tensors)
    return with_recipe(checkpoint, recipe, notes)


def _own(file: GgufFile) -> Config:
    return Config(file.path, file.metadata, f"{file.metadata['general.architecture']}.")


def _read(recipe: Recipe, file: GgufFile, notes: list[str]) -> Recipe:
    """A reranker keeps the pooling that `recipe` has."""
    config = _own(file)
    kind = config.count("pooling_type", 0, least=0, most=_RANK)
    if kind == _RANK or CLASSIFIER_TENSOR in file.tensors:
        recipe = _with_layers(replace(recipe, use="rerank"), file, _RANKING)
        labels = config.get("classifier.output_labels")
        if CLASSIFIER_TENSOR not in file.tensors:
            raise ModelError(
                f"{file.path} is a reranker without its {CLASSIFIER_TENSOR}; convert it again"
            )
        if recipe.width != 1 and (recipe.width, labels) != (2, ["yes", "no"]):
            raise config.unsupported(f"a classifier with {recipe.width} labels")
        return recipe
    if not kind:
        notes.append(
            "its file does not say how to pool, so a vector is the mean of a text's tokens"
        )
    # Only ollama's converter has a key for this. Its server and llama.cpp's normalise every vector.
    normalized = config.flag("normalize_embeddings", True)
    recipe = replace(recipe, pooling=(POOLING.get(kind, "mean"),), normalized=normalized)
    return _with_layers(recipe, file, _EMBEDDING)


def _with_layers(recipe: Recipe, file: GgufFile, names: dict[str, str]) -> Recipe:
    finder = Finder(file.path, file.tensors, [names])
    for role, name in names.items():
        if stored := file.tensors.get(f"{name}.weight"):
            shape = stored.shape[0] if stored.shape[1:] else 1, recipe.width
            bias = f"{name}.bias" in file.tensors
            layer = dense(finder, role, shape, bias, "tanh" if role == "pooler" else "identity")
            recipe = replace(recipe, layers=(*recipe.layers, layer))
    return recipe
