"""What a GGUF file can say of a language model that also embeds or reranks."""

from typing import Any

from forerun._models.checkpoint import Checkpoint
from forerun._models.families import reranker_form
from forerun._models.retrieval import is_named_reranker, recipe_of
from forerun._models.retrieval.from_gguf import POOLING


def retrieval_metadata(checkpoint: Checkpoint, name: str) -> tuple[dict[str, Any], list[str]]:
    """The values of whole keys, and notes on what is lost. `name` will be general.name."""
    if not (recipe := recipe_of(checkpoint)):
        return {}, []
    if recipe.use == "rerank":
        form = reranker_form(checkpoint.family)
        if not (form and recipe.answers and is_named_reranker(checkpoint.family, [name])):
            return {}, ["the file only writes text; rerank with the model's own files"]
        if recipe.answers != form.answers or recipe.default_prompt:
            return {}, ["the file reranks by its makers' defaults, not by its folder's settings"]
        return {}, []
    kinds = [kind for kind, mode in POOLING.items() if (mode,) == recipe.pooling]
    beyond = {
        "pooling": not kinds,
        "dense layers": recipe.layers,
        "lower-casing": recipe.lower_case,
        "template for texts": recipe.messages,
    }
    if lost := [what for what, is_there in beyond.items() if is_there]:
        what = " or ".join(lost)
        return {}, [f"the file only writes text, since the export cannot hold the model's {what}"]
    architecture, notes = checkpoint.family.gguf.architecture, []
    values: dict[str, Any] = {f"{architecture}.pooling_type": kinds[0]}
    if not recipe.normalized:
        values[f"{architecture}.normalize_embeddings"] = False
    if prompts := {key: text for key, text in recipe.prompts.items() if text}:
        notes.append(f"GGUF has no place for prompts, so put these before a text: {prompts!r}")
    if recipe.embedding_size != recipe.width:
        notes.append(f"GGUF has no truncate_dim, so ask for {recipe.embedding_size} dimensions")
    return values, notes
