"""Mends what the published files of some tokenizers get wrong."""

from tokenizers import Tokenizer

from forerun._text.split_rules import SPLIT_RULES
from forerun._text.steps import flat_steps
from forerun._text.vocabulary import set_wrapping, wrapping

# Control tokens of Gemma 4 that its GGUF files have as ordinary ones, for llama.cpp to print.
GEMMA4_TAGS = frozenset(
    (
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>", '<|"|>'),
    )
)


def is_gemma4(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.token_to_id(text) is not None for text in ("<|turn>", *GEMMA4_TAGS))


def require_start(tokenizer: Tokenizer, start: int | None) -> None:
    """Gemma 4 writes nonsense without its start token, which many files leave to the template."""
    before, after = wrapping(tokenizer)
    if not before:
        set_wrapping(tokenizer, [start], after)


def mend_tekken(tokenizer: Tokenizer) -> None:
    """Mistral Small 3's tokenizer.json splits text as Llama 3 does, unlike its tekken.json."""
    if (tokenizer.token_to_id("[INST]"), tokenizer.token_to_id("<SPECIAL_999>")) != (3, 999):
        return
    patterns = [step.get("pattern") for step in flat_steps(tokenizer.pre_tokenizer)]
    if {"Regex": SPLIT_RULES["llama-bpe"].patterns[0]} in patterns:
        tokenizer.pre_tokenizer = SPLIT_RULES["tekken"].pre_tokenizer()
