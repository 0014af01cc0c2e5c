"""WordPiece and Unigram, which text encoders use, from files that have only their pieces."""

from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


def word_piece(
    pieces: Sequence[str],
    unknown: str,
    *,
    lower_case: bool,
    strip_accents: bool,
    splits_chinese: bool = True,
) -> Tokenizer:
    """A piece that goes on with a word starts with ##."""
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=splits_chinese, strip_accents=strip_accents, lowercase=lower_case
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(
    scored: list[tuple[str, float]], unknown: int, charsmap: bytes, *, prefixed: bool, tidy: bool
) -> Tokenizer:
    """`charsmap` is SentencePiece's compiled normalizer. `tidy` drops surplus spaces."""
    tokenizer = Tokenizer(models.Unigram(scored, unknown, False))
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if tidy:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if prefixed else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def set_pair_wrapping(tokenizer: Tokenizer, start: int, end: int) -> None:
    """WordPiece models tell a pair's texts apart by token types, and the others by a second end."""
    has_types = isinstance(tokenizer.model, models.WordPiece)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="start $A end",
        pair="start $A end " + ("$B:1 end:1" if has_types else "end $B:0 end"),
        special_tokens=[("start", start), ("end", end)],
    )
