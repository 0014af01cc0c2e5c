"""A vocabulary from GGUF metadata: byte-level BPE, or SentencePiece's BPE with byte fallback."""

from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile
from forerun._text.vocabulary import Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By tokenizer.ggml.pre: the patterns that cut a text up before any merge.
_SPLITS = {
    "gpt-2": [_GPT2_WORDS],
    "smollm": [r"\p{N}", _GPT2_WORDS],
    "starcoder": [r"\p{N}", _GPT2_WORDS],
    "llama-bpe": [_LLAMA3_WORDS],
}
# Converters record one end token; a chat template may end turns with another.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")


class _Metadata:
    def __init__(self, file: GgufFile) -> None:
        self.path, self.values = file.path, file.metadata

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str, of: type, length: int | None = None) -> list[Any]:
        items = self.get(key)
        if not isinstance(items, list) or (items and not isinstance(items[0], of)):
            raise damaged(self.path, f"tokenizer.ggml.{key} is missing or of the wrong type")
        if length not in (None, len(items)):
            raise damaged(self.path, f"tokenizer.ggml.{key} does not have one item per token")
        return items


def vocabulary_from_gguf(file: GgufFile) -> Vocabulary:
    metadata = _Metadata(file)
    kind = metadata.get("model")
    if kind not in ("gpt2", "llama"):
        found = "no tokenizer" if kind in (None, "none") else f"the unsupported tokenizer {kind!r}"
        raise ModelError(
            f"{file.path} has {found}; name the original model with the tokenizer option"
        )
    tokens: list[str] = metadata.array("tokens", str)
    types = [_NORMAL] * len(tokens)
    if metadata.get("token_type") is not None:
        types = metadata.array("token_type", int, len(tokens))

    def token_id(name: str) -> int | None:
        id = metadata.get(f"{name}_token_id")
        return id if isinstance(id, int) and 0 <= id < len(tokens) else None

    try:
        if kind == "gpt2":
            tokenizer = _byte_level(metadata, tokens)
        else:
            tokenizer = _sentencepiece(metadata, tokens, types)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=type != _USER_DEFINED, normalized=False)
                for token, type in zip(tokens, types, strict=True)
                if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        starts = metadata.get(
            "add_bos_token", kind == "llama" or metadata.get("pre") == "llama-bpe"
        )
        ends = metadata.get("add_eos_token", False)
        _wrap(tokenizer, token_id("bos") if starts else None, token_id("eos") if ends else None)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise damaged(file.path, f"its tokenizer is inconsistent ({error})") from None

    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
        for key, value in file.metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(value, str)
    }
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    named = {
        f"{name}_token": tokens[id]
        for name, key in names.items()
        if (id := token_id(key)) is not None
    }
    end_tokens = {token_id(name) for name in ("eos", "eot", "eom")}
    end_tokens |= {
        tokenizer.token_to_id(end) for end in _TURN_ENDS if end in templates.get("default", "")
    }
    return Vocabulary(tokenizer, named, {id for id in end_tokens if id is not None}, templates)


def _byte_level(metadata: _Metadata, tokens: list[str]) -> Tokenizer:
    rule = metadata.get("pre")
    if not isinstance(rule, str) or rule not in _SPLITS:
        raise ModelError(
            f"{metadata.path} splits text by the rule {rule!r}, which is not supported; "
            "name the original model with the tokenizer option"
        )
    merges = [tuple(merge.split(" ")) for merge in metadata.array("merges", str)]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: _Metadata, tokens: list[str], types: list[int]) -> Tokenizer:
    scores = metadata.array("scores", float, len(tokens))
    ids = {token: id for id, token in enumerate(tokens)}
    # SentencePiece joins whichever neighbours make the best-scoring piece.
    ranked = sorted(range(len(tokens)), key=lambda id: -scores[id])
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[id] for id in ranked if types[id] == _NORMAL)
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefixed = bool(metadata.get("add_space_prefix", True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(prefixed)),
        ]
    )
    return tokenizer


def _wrap(tokenizer: Tokenizer, start: int | None, end: int | None) -> None:
    """Has the tokenizer put these tokens around a text when it adds special tokens."""
    specials = [(name, id) for name, id in (("start", start), ("end", end)) if id is not None]
    template = ["start"] * (start is not None) + ["$A"] + ["end"] * (end is not None)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
