"""What a model can be asked for, as far as its vocabulary and templates show."""

from typing import TYPE_CHECKING

from forerun._text.thought_formats import thought_format
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

if TYPE_CHECKING:
    from forerun._models.retrieval.recipe import Recipe


def text_capabilities(vocabulary: Vocabulary, recipe: "Recipe | None" = None) -> list[str]:
    """Every load calls this, so it renders no template and lists no tokens."""
    if recipe and not recipe.writes:
        return [recipe.use]
    template = vocabulary.templates.get("default")
    chats = bool(template) and not isinstance(template, BrokenTemplate)
    found = {
        "completion": True,
        "tools": chats,  # a template that has no place for tools gets them in its system text
        # Many models that never think have the tokens for it, so only the templates count.
        "thinking": chats and thought_format(vocabulary.templates.values(), ()),
        "vision": vocabulary.vision,
        "insert": vocabulary.infill_format,
    }
    return [name for name, applies in found.items() if applies] + ([recipe.use] if recipe else [])
