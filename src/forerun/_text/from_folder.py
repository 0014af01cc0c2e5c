"""A vocabulary from a model's folder."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from forerun._errors import ModelError
from forerun._formats.files import damaged, read_json, read_text
from forerun._formats.handles import ModelFiles
from forerun._models.config import Config
from forerun._text.corrections import is_gemma4, mend_tekken, require_start
from forerun._text.markers import settle_markers
from forerun._text.vocabulary import BrokenTemplate, Vocabulary, set_wrapping, wrapping

_STANDARD_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip")
_PIECES = "vocab.txt"
_WORD_PIECE_TOKENS = {f"{n}_token": f"[{n.upper()}]" for n in ("unk", "sep", "pad", "cls", "mask")}


def vocabulary_from_folder(folder: Path, files: ModelFiles | None = None) -> Vocabulary:
    path, files = folder / "tokenizer.json", files or ModelFiles()
    has_pieces = has_word_pieces(folder, files)
    if not (has_pieces or files.exists(path)):
        other = ", and its tekken.json cannot be read" * files.exists(folder / "tekken.json")
        raise ModelError(
            f"{folder} has no tokenizer.json{other}; add it, or name a source that has one with "
            "the tokenizer option"
        )
    config, old = (
        Config(path, read_json(path, files, optional=True))
        for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json")
    )
    # As in transformers, the older file wins unless the newer one lists the added tokens.
    configs = (old, config) if "added_tokens_decoder" in config else (config, old)
    named = _named_tokens(configs[0]) | _named_tokens(configs[1])
    if has_pieces:
        named = _WORD_PIECE_TOKENS | named
        tokenizer = _from_word_pieces(folder / _PIECES, config, named, files)
    else:
        tokenizer = _from_json(path, files)
    _add_listed_tokens(tokenizer, config.section("added_tokens_decoder"))
    _mark_special(tokenizer, [*named.values(), *_extra_tokens(config), *_extra_tokens(old)])
    start, end = (
        tokenizer.token_to_id(named[key]) if key in named else None
        for key in ("bos_token", "eos_token")
    )
    _follow_wrapping_flags(tokenizer, config, start, end)
    mend_tekken(tokenizer)
    if is_gemma4(tokenizer):
        require_start(tokenizer, start)
    return settle_markers(
        tokenizer, named, [] if end is None else [end], _templates(folder, config, files)
    )


def has_word_pieces(folder: Path, files: ModelFiles) -> bool:
    """Whether its tokenizer is only a list of WordPiece's pieces, as older encoders have."""
    return not files.exists(folder / "tokenizer.json") and files.exists(folder / _PIECES)


def folder_templates(folder: Path, files: ModelFiles) -> dict[str, str]:
    path = folder / "tokenizer_config.json"
    return _templates(folder, Config(path, read_json(path, files, optional=True)), files)


def _from_json(path: Path, files: ModelFiles) -> Tokenizer:
    text = read_text(path, files)
    try:
        return Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises a bare Exception, or panics
        raise damaged(path, str(error)) from None


def _from_word_pieces(
    path: Path, config: Config, named: dict[str, str], files: ModelFiles
) -> Tokenizer:
    from forerun._text.encoder_tokenizers import set_pair_wrapping, word_piece

    kind = config.text("tokenizer_class", "Bert")
    if not re.fullmatch(r"(Bert|DistilBert|Electra)(Tokenizer(Fast)?)?", kind):
        raise config.unsupported(f"a {kind!r} without its tokenizer.json")
    pieces = [line.rstrip() for line in read_text(path, files).removesuffix("\n").split("\n")]
    unknown, start, end = (named[f"{name}_token"] for name in ("unk", "cls", "sep"))
    if lacking := [token for token in (unknown, start, end) if token not in pieces]:
        raise damaged(path, f"it has no line with {lacking[0]!r}")
    lower_case = config.flag("do_lower_case", True)
    tokenizer = word_piece(
        pieces,
        unknown,
        lower_case=lower_case,
        strip_accents=config.flag("strip_accents", lower_case),
        splits_chinese=config.flag("tokenize_chinese_chars", True),
    )
    set_pair_wrapping(tokenizer, pieces.index(start), pieces.index(end))
    added = Config(
        more := path.with_name("added_tokens.json"), read_json(more, files, optional=True)
    )
    tokenizer.add_tokens(sorted(added.values, key=lambda token: added.count(token, least=0)))
    return tokenizer


def _content(value: Any) -> str | None:
    """A token is written as its text, or as an object that has the text and some flags."""
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None


def _named_tokens(config: Config) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {}
    for key, value in {**config.values, **(extra if isinstance(extra, dict) else {})}.items():
        if key.endswith("_token") and (content := _content(value)) is not None:
            named[key] = content
        elif key in _STANDARD_TOKENS and value is not None:
            raise config.invalid(key, "a token's text")
    return named


def _extra_tokens(config: Config) -> list[str]:
    contents = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key, [])
        values = list(listed.values()) if isinstance(listed, dict) else listed
        if not isinstance(values, list) or None in map(_content, values):
            raise config.invalid(key, "a list of tokens")
        contents += [content for content in map(_content, values) if content]
    return contents


def _add_listed_tokens(tokenizer: Tokenizer, listed: Config) -> None:
    """Adds the tokens that tokenizer.json lacks, and changes the flags of those it has."""
    present = tokenizer.get_added_tokens_decoder()
    changed: dict[int, AddedToken] = {}
    for key in listed.values:
        entry = listed.section(key)
        if not (key.isdecimal() and len(key) < 10 and (content := _content(entry.values))):
            raise listed.invalid(key, "a token's content and flags, under its id")
        special = entry.flag("special")
        flags = {flag: entry.flag(flag) for flag in _TOKEN_FLAGS}
        flags |= {"special": special, "normalized": entry.flag("normalized", not special)}
        token = AddedToken(content, **flags)
        if repr(present.get(int(key))) != repr(token):
            changed[int(key)] = token
    # One call, since each call rebuilds the tokenizer's matcher.
    tokenizer.add_tokens([changed[id] for id in sorted(changed)])


def _mark_special(tokenizer: Tokenizer, contents: list[str]) -> None:
    """A named token is never split, even if tokenizer.json has it as an ordinary one."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    known = (text for text in contents if tokenizer.token_to_id(text) is not None)
    if unmarked := [text for text in known if text not in added]:
        tokenizer.add_special_tokens(unmarked)


def _follow_wrapping_flags(
    tokenizer: Tokenizer, config: Config, start: int | None, end: int | None
) -> None:
    own = wrapping(tokenizer)
    wanted = [
        ([token] if config.flag(key) else []) if key in config else ids
        for key, token, ids in (("add_bos_token", start, own[0]), ("add_eos_token", end, own[1]))
    ]
    if wanted != list(own):
        set_wrapping(tokenizer, *wanted)


def _templates(folder: Path, config: Config, files: ModelFiles) -> dict[str, str]:
    """The chat templates from the first file that has any. A bad one fails only when used."""
    paths = {}
    if files.exists(more := folder / "additional_chat_templates"):
        paths = {path.stem: path for path in sorted(more.glob("*.jinja"))}
    if files.exists(folder / "chat_template.jinja"):
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: _read_template(path, files) for name, path in paths.items()}
    try:
        for path in (folder / "chat_template.json", folder / "processor_config.json"):
            if "chat_template" not in config:
                config = Config(path, read_json(path, files, optional=True))
        return _listed_templates(config)
    except ModelError as error:
        return {"default": BrokenTemplate(error)}


def _read_template(path: Path, files: ModelFiles) -> str:
    try:
        return read_text(path, files)
    except ModelError as error:
        return BrokenTemplate(error)


def _listed_templates(config: Config) -> dict[str, str]:
    pairs: list[tuple[Any, Any]]
    match config.get("chat_template", {}):
        case dict(named):
            pairs = list(named.items())
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            pairs = [(entry.get("name"), entry.get("template")) for entry in entries]
        case other:
            pairs = [("default", other)]
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise config.invalid("chat_template", "a string, or a list of names and templates")
    return dict(pairs)
