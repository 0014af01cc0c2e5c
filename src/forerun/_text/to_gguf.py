"""A vocabulary as GGUF metadata: the inverse of from_gguf.py."""

import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import models

from forerun._errors import ModelError
from forerun._text.corrections import GEMMA4_TAGS, is_gemma4
from forerun._text.from_gguf import END_KEYS, NAMED_TOKENS, PREFIX, TEMPLATE_KEY, TokenType
from forerun._text.markers import KNOWN_ENDS, all_end_tokens, implied_end_tokens
from forerun._text.split_rules import DIGIT, GPT2_WORDS, SPLIT_RULES
from forerun._text.steps import flat_steps
from forerun._text.vocabulary import BrokenTemplate, Vocabulary, wrapping

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def tokenizer_metadata(
    vocabulary: Vocabulary, rows: int, end_tokens: Collection[int] = ()
) -> dict[str, Any]:
    """The values of whole keys such as "tokenizer.ggml.tokens", for an embedding of `rows` rows.

    A value is a str, a bool, an int (to be written as UINT32), or a list, never empty, of str, of
    int (INT32) or of float (FLOAT32). Rows without a token are named [PAD<id>]. `end_tokens` are
    the checkpoint's; GGUF has keys for three, and a reader has to find any others by itself.
    Raises ModelError, with the feature's name, if GGUF cannot express the tokenizer.
    """
    tokenizer = vocabulary.tokenizer
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise _refusal(f"the model {model['type']}")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise _refusal(key)
    tokens, types = _tokens(description, rows)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    steps = flat_steps(tokenizer.normalizer) + flat_steps(tokenizer.pre_tokenizer)
    if model.get("byte_fallback"):
        values = _sentencepiece(model, steps, tokens, merges)
        if is_gemma4(tokenizer) and not values["add_space_prefix"]:
            values = {"model": "gemma4", "add_space_prefix": False} | _listed(merges)
            types = [
                int(TokenType.USER_DEFINED) if token in GEMMA4_TAGS else type
                for token, type in zip(tokens, types, strict=True)
            ]
    else:
        values = _byte_level(model, steps, merges, tokens, types)
    values |= {"tokens": tokens, "token_type": types}
    values |= _special_ids(vocabulary, rows, end_tokens)
    return {PREFIX + key: value for key, value in values.items()} | _templates(vocabulary)


def _refusal(what: str) -> ModelError:
    return ModelError(
        f"the tokenizer has {what}, which GGUF cannot express; run the model from its own files"
    )


def _tokens(description: dict[str, Any], rows: int) -> tuple[list[str], list[int]]:
    model = description["model"]
    fallback = model.get("byte_fallback")
    tokens, types = [f"[PAD{id}]" for id in range(rows)], [TokenType.UNUSED] * rows
    added = {token["id"]: token for token in description["added_tokens"]}
    for text, id in model["vocab"].items():
        if id >= rows and id not in added:
            raise _refusal(f"more tokens than the model's {rows:,} rows")
        if id < rows and text != tokens[id]:
            is_byte = fallback and text in _BYTE_TOKENS
            tokens[id], types[id] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for id, token in added.items():
        if id >= rows:
            continue  # Gemma 3's marker for images has no row in its text-only models
        text = token["content"]
        if token["special"]:
            unknown = text == model.get("unk_token")
            tokens[id], types[id] = text, TokenType.UNKNOWN if unknown else TokenType.CONTROL
        else:  # these are matched in the text as it was typed
            tokens[id] = text.replace("▁", " ") if fallback else text
            types[id] = TokenType.USER_DEFINED
    return tokens, list(map(int, types))


def _byte_level(
    model: dict[str, Any],
    steps: list[dict[str, Any]],
    merges: list[list[str]],
    tokens: list[str],
    types: list[int],
) -> dict[str, Any]:
    patterns, composes = [], False
    for step in steps:
        match step:
            case {"type": "NFC"}:
                composes = True
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}} if (
                step["behavior"],
                step["invert"],
            ) in (("Isolated", False), ("Removed", True)):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                patterns += [GPT2_WORDS] * step["use_regex"]
            case {"type": "ByteLevel", "add_prefix_space": True}:
                raise _refusal("add_prefix_space in byte-level BPE")
            case _:
                raise _refusal(f"the step {step['type']}")
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise _refusal("neither byte-level pieces nor byte fallback")
    whole_words = bool(model.get("ignore_merges"))
    alike = {
        rule.whole_words: name
        for name, rule in reversed(SPLIT_RULES.items())  # the first name wins
        if rule.patterns == tuple(patterns)
    }
    if alike and (whole_words in alike or _merges_make_all(model, merges, tokens, types)):
        name = alike.get(whole_words) or alike[not whole_words]
        form = {"normalizer.nfc": composes} if composes != SPLIT_RULES[name].composes else {}
        return {"model": "gpt2", "pre": name} | form | _listed(merges)
    flags = f"ignore_merges {'on' if whole_words else 'off'}"
    raise _refusal(f"the split rule {patterns} ({flags})")


def _listed(merges: list[list[str]]) -> dict[str, list[str]]:
    return {"merges": [" ".join(merge) for merge in merges]} if merges else {}


def _merges_make_all(
    model: dict[str, Any], merges: list[list[str]], tokens: list[str], types: list[int]
) -> bool:
    """If so, `ignore_merges` only saves time, and a rule may have it either way."""
    bpe = models.BPE(model["vocab"], [(left, right) for left, right in merges])
    pieces = (token for token, type in zip(tokens, types, strict=True) if type == TokenType.NORMAL)
    return all(len(bpe.tokenize(piece)) == 1 for piece in pieces)


def _sentencepiece(
    model: dict[str, Any], steps: list[dict[str, Any]], tokens: list[str], merges: list[list[str]]
) -> dict[str, Any]:
    prefixed = replaced = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaced = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                prefixed, replaced = prefixed or step["prepend_scheme"] != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if replaced:
                pass  # Gemma's: no space is left to split at
            case _:
                raise _refusal(f"the step {step['type']} with byte fallback")
    if not replaced or model.get("ignore_merges") or not model["vocab"].keys() >= _BYTE_TOKENS:
        raise _refusal("byte fallback that is not SentencePiece's")
    # The earlier a piece's first merge comes, the higher its score.
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(map("".join, merges)))}
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _special_ids(vocabulary: Vocabulary, rows: int, end_tokens: Collection[int]) -> dict[str, Any]:
    tokenizer, named = vocabulary.tokenizer, vocabulary.named_tokens
    # GGUF can put only its eos token after a text. The one that had the name still ends a turn.
    after = wrapping(tokenizer)[1]
    if len(after) == 1 and not any("eos_token" in each for each in vocabulary.templates.values()):
        named = {**named, "eos_token": str(tokenizer.id_to_token(after[0]))}
    found = {k: tokenizer.token_to_id(named[n]) for n, k in NAMED_TOKENS.items() if n in named}
    values: dict[str, Any] = {key: id for key, id in found.items() if id is not None and id < rows}
    for name, ids in zip(("bos", "eos"), wrapping(tokenizer), strict=True):
        if ids and ids != [values.setdefault(f"{name}_token_id", ids[0])]:
            raise _refusal(f"the tokens {ids} around every text, in place of its {name}_token")
        values[f"add_{name}_token"] = bool(ids)
    free = [key for key in END_KEYS if key not in values]
    ends = {id for id in all_end_tokens(vocabulary, end_tokens) if 0 <= id < rows}
    ends -= {values.get("eos_token_id")}
    kept = {name: text for name, text in named.items() if name in NAMED_TOKENS}
    implied = ends & implied_end_tokens(tokenizer, kept, vocabulary.templates)
    if len(ends - implied) > len(free):
        raise _refusal(f"more than {len(END_KEYS)} end tokens that only its configs name")
    # Other runtimes know the usual ones too, but do not look for them in the template.
    usual = implied & {*map(tokenizer.token_to_id, KNOWN_ENDS)}
    others = [*sorted(ends - implied), *sorted(implied - usual), *sorted(usual & {*end_tokens})]
    return values | dict(zip(free, others, strict=False))


def _templates(vocabulary: Vocabulary) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, source in vocabulary.templates.items():
        if isinstance(source, BrokenTemplate):
            raise ModelError(f"the model's chat template is broken ({source}); mend or remove it")
        if name == "default":
            values[TEMPLATE_KEY] = source
        else:
            name = re.sub(r"[^A-Za-z0-9]", "_", name)
            values[f"{TEMPLATE_KEY}.{name}"] = source
            values.setdefault(f"{TEMPLATE_KEY}s", []).append(name)
    return values
