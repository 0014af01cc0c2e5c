"""How each family marks its reasoning. Readers and grammars are made from this."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

# Whether an output starts with a thought: it cannot ("no"), it may ("maybe"), or the prompt has
# already opened one ("begun").
Thinking = Literal["no", "maybe", "begun"]


class ThoughtFormat(NamedTuple):
    """An output is `opening thought closing gap`, and then the answer."""

    opening: str
    closing: str
    gap: str = ""
    # Some families wrap the answer too. The first opening is the usual one; "" makes it optional.
    answer_openings: tuple[str, ...] = ()
    answer_closing: str = ""
    # Marks that may stand between messages. With these, an output is a series of messages:
    # thoughts, wrapped answers and calls, in any order.
    between_messages: tuple[str, ...] = ()


THINK = ThoughtFormat("<think>", "</think>", "\n\n")
GRANITE3 = ThoughtFormat("<think>", "</think>", "", ("<response>", ""), "</response>")
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]")
GEMMA4 = ThoughtFormat("<|channel>thought", "<channel|>")
HARMONY = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>assistant",
    (
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    "<|end|>",
    ("<|start|>assistant", "<|end|>", "<|call|>"),
)

THOUGHT_FORMATS = (THINK, GRANITE3, MISTRAL, GEMMA4, HARMONY)

# What gives a format away, in a template or among a vocabulary's added tokens. The first wins.
_SIGNS = {
    "<|channel|>": HARMONY,
    "<|channel>": GEMMA4,
    "[THINK]": MISTRAL,
    "<response>": GRANITE3,
    "<think>": THINK,
    "</think>": THINK,
}


def thought_format(templates: Iterable[str], added_tokens: Iterable[str]) -> ThoughtFormat | None:
    """None for a model that shows no sign of thinking."""
    for text in ("".join(templates), "".join(added_tokens)):
        for sign, format in _SIGNS.items():
            if sign in text and (format is not GRANITE3 or format.opening in text):
                return format
    return None


def thinking_after(prompt_end: str, format: ThoughtFormat) -> Thinking:
    """For a prompt that ends with the template's opening of a new turn."""
    text = prompt_end.rstrip()
    if text.endswith(format.opening):
        return "begun"
    return "no" if text.endswith(format.closing) else "maybe"
