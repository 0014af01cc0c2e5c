"""A vocabulary from GGUF metadata: byte-level BPE, BPE with byte fallback, WordPiece or Unigram."""

import enum
import itertools
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile
from forerun._models.config import Config
from forerun._models.families import gguf_family
from forerun._text.corrections import GEMMA4_TAGS, is_gemma4, require_start
from forerun._text.encoder_tokenizers import set_pair_wrapping, unigram, word_piece
from forerun._text.markers import settle_markers
from forerun._text.split_rules import SPLIT_RULES, SplitRule
from forerun._text.vocabulary import BrokenTemplate, Vocabulary, set_wrapping


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
# A chat template's name for a token -> the key of its id. "seperator" is GGUF's own spelling.
NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",
    "prefix_token": "fim_pre_token_id",
    "suffix_token": "fim_suf_token_id",
    "middle_token": "fim_mid_token_id",
    "fim_pad_token": "fim_pad_token_id",
    "fim_repo_token": "fim_rep_token_id",
    "fim_sep_token": "fim_sep_token_id",
}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_ADDED = frozenset((TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
_LONGEST_PIECE = 256
_WORD_PIECE, _UNIGRAM = "bert", "t5"  # GGUF names each kind of tokenizer after a model that has it

Ids = dict[str, int]
Merges = list[Any]  # pairs of tokens


def vocabulary_from_gguf(file: GgufFile) -> Vocabulary:
    config = Config(file.path, file.metadata, PREFIX)
    has_gemma4s_kind, kind = _has_gemma4s_kind(config), config.text("model", "")
    rule = None if has_gemma4s_kind else _split_rule(config)
    tokens: list[str] = config.items("tokens", str)
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if "token_type" in config:
        types = config.items("token_type", int, len(tokens))
    # Files give -1, signed or not, for a token that the model lacks.
    given = {
        key: config.count(key, most=1 << 64, least=-1)
        for key in {*NAMED_TOKENS.values(), *END_KEYS}
        if key in config
    }
    ids = {key: id for key, id in given.items() if 0 <= id < len(tokens)}
    starts = config.flag("add_bos_token", rule is None or rule.starts)
    ends = config.flag("add_eos_token")
    family = None if rule else gguf_family(file.metadata.get("general.architecture"))

    def strips_space(marker: str) -> bool:
        return bool(family and family.gguf.marker_strips_space(marker))

    try:
        if rule:
            tokenizer = _byte_level(config, rule, tokens, types)
        elif has_gemma4s_kind:
            tokenizer = _with_byte_fallback(*_listed_merges(config, tokens, types), "<unk>", False)
        elif kind == _WORD_PIECE:
            tokens = list(map(_as_word_piece, tokens, types))
            tokenizer = _word_piece(config, tokens, ids)
        elif kind == _UNIGRAM:
            tokenizer = _unigram(config, tokens, types, ids)
        else:
            tokenizer = _sentencepiece(config, tokens, types)
        control = GEMMA4_TAGS if is_gemma4(tokenizer) else frozenset()
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=type != TokenType.USER_DEFINED or token in control,
                    normalized=False,
                    rstrip=strips_space(token),
                )
                for token, type in zip(tokens, types, strict=True)
                if type in _ADDED
            ]
        )
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise damaged(file.path, f"its tokenizer is inconsistent ({error})") from None
    start, end = ids.get("bos_token_id"), ids.get("eos_token_id")
    set_wrapping(tokenizer, [start] if starts else [], [end] if ends else [])
    has_pairs = starts and ends and config.get("add_sep_token")
    if has_pairs or kind in (_WORD_PIECE, _UNIGRAM) or config.get("pre") == "roberta-bpe":
        _wrap_for_encoder(config, tokenizer, ids)
    if has_gemma4s_kind or is_gemma4(tokenizer):
        require_start(tokenizer, start)

    named = {name: tokens[ids[key]] for name, key in NAMED_TOKENS.items() if key in ids}
    end_tokens = [ids[key] for key in END_KEYS if key in ids]
    return settle_markers(tokenizer, named, end_tokens, _templates(file), strips_space)


def require_known_tokenizer(file: GgufFile) -> None:
    """Refuses a kind of tokenizer that is not supported, without the time it takes to build one."""
    config = Config(file.path, file.metadata, PREFIX)
    if not _has_gemma4s_kind(config):
        _split_rule(config)


def _has_gemma4s_kind(config: Config) -> bool:
    return "gemma4" in (config.text("model", ""), config.text("pre", ""))


def _split_rule(config: Config) -> SplitRule | None:
    """The pre-tokenizer's rule, or None for the kinds of tokenizer that have no choice of one."""
    kind = config.text("model", "none")
    if kind in ("llama", _WORD_PIECE, _UNIGRAM):
        return None
    if kind != "gpt2":
        problem = "has no tokenizer" if kind == "none" else f"has a tokenizer of the kind {kind!r}"
    elif "pre" not in config:
        problem = f"does not say how it splits text ({PREFIX}pre)"
    elif (name := config.text("pre")) not in SPLIT_RULES:
        problem = f"splits text by the rule {name!r}"
    else:
        return SPLIT_RULES[name]
    raise ModelError(
        f"{config.path} {problem}, which is not supported; "
        "name the original model with the tokenizer option"
    )


def _templates(file: GgufFile) -> dict[str, str]:
    return {
        key[len(TEMPLATE_KEY) + 1 :] or "default": (
            value if isinstance(value, str) else BrokenTemplate(f"{key} is not a string")
        )
        for key, value in file.metadata.items()
        if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
    }


def _listed_merges(config: Config, tokens: list[str], types: list[int]) -> tuple[Ids, Merges]:
    merges = []
    # Writers leave an empty list out, and a vocabulary of single bytes has no merges.
    pieces = (token for token, type in zip(tokens, types, strict=True) if type == TokenType.NORMAL)
    if "merges" in config or any(len(piece) > 1 for piece in pieces):
        merges = [tuple(merge.split(" ")) for merge in config.items("merges", str)]
    ids = dict(zip(tokens, itertools.count()))
    # The library's own check can panic, and a panic is not an Exception.
    if set(map(len, merges)) - {2} or not all(map(ids.__contains__, map("".join, merges))):
        raise config.invalid("merges", "a list of pairs that each make a token")
    return ids, merges


def _byte_level(config: Config, rule: SplitRule, tokens: list[str], types: list[int]) -> Tokenizer:
    ids, merges = _listed_merges(config, tokens, types)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
    if config.flag("normalizer.nfc", rule.composes):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = rule.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(config: Config, tokens: list[str], types: list[int]) -> Tokenizer:
    scores = config.items("scores", float, len(tokens))
    ids = {token: id for id, token in enumerate(tokens)}
    # SentencePiece joins whichever neighbours make the best-scoring piece, the leftmost of equals.
    # So a run of spaces, whose pieces all score the same, grows from the left: longest first.
    ranked = sorted(range(len(tokens)), key=lambda id: (-scores[id], -len(tokens[id])))
    merges: Merges = [
        (token[:cut], token[cut:])
        for token in (tokens[id] for id in ranked if types[id] == TokenType.NORMAL)
        for cut in range(min(len(token), _LONGEST_PIECE) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    return _with_byte_fallback(ids, merges, unknown, config.flag("add_space_prefix", True))


def _with_byte_fallback(ids: Ids, merges: Merges, unknown: str | None, prefixed: bool) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *[decoders.Strip(" ", left=1)] * prefixed,
        ]
    )
    return tokenizer


def _as_word_piece(token: str, type: int) -> str:
    """The converter marks the pieces that start a word, where WordPiece marks the others."""
    if token.startswith("▁"):
        return token[1:]
    is_marker = type in _ADDED or (token.startswith("[") and token.endswith("]"))
    return token if is_marker else f"##{token}"


def _word_piece(config: Config, pieces: list[str], ids: Ids) -> Tokenizer:
    # Older files do not say, but only a vocabulary that keeps case has capitals.
    lower_case = config.flag("normalizer.lowercase", "A" not in pieces)
    strip_accents = config.flag("normalizer.strip_accents", lower_case)
    unknown = pieces[ids["unknown_token_id"]] if "unknown_token_id" in ids else "[UNK]"
    return word_piece(pieces, unknown, lower_case=lower_case, strip_accents=strip_accents)


def _unigram(config: Config, tokens: list[str], types: list[int], ids: Ids) -> Tokenizer:
    scored = list(zip(tokens, config.items("scores", float, len(tokens)), strict=True))
    unknown = ids.get("unknown_token_id")
    charsmap = config.items("precompiled_charsmap", int) if "precompiled_charsmap" in config else []
    return unigram(
        scored,
        types.index(TokenType.UNKNOWN) if unknown is None else unknown,
        bytes(byte & 0xFF for byte in charsmap),  # they may be signed
        prefixed=config.flag("add_space_prefix"),
        tidy=config.flag("remove_extra_whitespaces"),
    )


def _wrap_for_encoder(config: Config, tokenizer: Tokenizer, ids: Ids) -> None:
    """Older files have no flags for this, and some have no ids."""
    start, end = ids.get("bos_token_id"), ids.get("eos_token_id")
    if config.get("model") == _WORD_PIECE:
        start = tokenizer.token_to_id("[CLS]") if start is None else start
        end = ids.get("seperator_token_id", tokenizer.token_to_id("[SEP]") or end)
    elif not (config.flag("add_bos_token", True) and config.flag("add_eos_token", True)):
        return
    if start is not None and end is not None:
        set_pair_wrapping(tokenizer, start, end)
