"""How byte-level BPE tokenizers cut a text up before any merge, by their names in GGUF."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]  # each is applied to the pieces that the one before made
    whole_words: bool = False  # a piece that is a token is taken without trying merges
    composes: bool = False  # text is put in Unicode's form NFC, unless the file says otherwise
    starts: bool = False  # a start token is added unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # threes, counted from the right
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _marked_words() -> tuple[str]:
    """Combining marks, such as the vowels of Thai and Hindi, stay in their words."""
    words, signs = rf"{_LEAD}[\p{{L}}\p{{M}}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    return (f"{_CONTRACTION}|{words}|{DIGIT}|{signs}|{_SPACES}",)


def _cased_words(ending: str, digits: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_RULES = {
    ("gpt-2", "phi-2", "granite-docling", "roberta-bpe"): SplitRule((GPT2_WORDS,)),
    ("smollm", "starcoder", "refact"): SplitRule((DIGIT, GPT2_WORDS)),  # Granite 3 is "refact"
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): SplitRule(
        _words(_THREE_DIGITS), whole_words=True, starts=True
    ),
    ("dbrx", "smaug-bpe"): SplitRule(_words(_THREE_DIGITS)),  # Phi-4, Granite 4 and SmolLM3
    ("qwen2", "deepseek-r1-qwen"): SplitRule(_words(DIGIT), composes=True),
    ("qwen35",): SplitRule(_marked_words()),  # without NFC, as llama.cpp's own tests have it
    ("tekken", "pixtral"): SplitRule(_cased_words("", DIGIT), whole_words=True, starts=True),
    ("tekken-num3",): SplitRule(_cased_words("", _THOUSANDS), whole_words=True, starts=True),
    ("gpt-4o",): SplitRule(_cased_words(f"{_CONTRACTION}?", _THREE_DIGITS)),  # Phi-4-mini, gpt-oss
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names}
