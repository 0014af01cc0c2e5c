"""A vocabulary from a model's folder."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from forerun._errors import ModelError
from forerun._formats.files import damaged, read_json, read_text
from forerun._text.vocabulary import Vocabulary


def vocabulary_from_folder(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise ModelError(
            f"{folder} has no tokenizer.json; add it, or name a source that has one with the "
            "tokenizer option"
        )
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise damaged(path, str(error)) from None

    config = read_json(folder / "tokenizer_config.json", optional=True)
    named = _named_tokens(read_json(folder / "special_tokens_map.json", optional=True))
    named |= _named_tokens(config)
    end = tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None
    return Vocabulary(tokenizer, named, set() if end is None else {end}, _templates(folder, config))


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {}
    for key, value in config.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            named[key] = content
    return named


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        return {"default": read_text(folder / "chat_template.jinja")}
    match config.get("chat_template"):
        case str(template):
            return {"default": template}
        case list(entries):
            entries = [entry for entry in entries if isinstance(entry, dict)]
            return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {}
