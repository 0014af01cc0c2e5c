"""An exported file's metadata. Users keep exports, so every older version must still load."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._models.checkpoint import sampling_defaults
from forerun._models.config import Config
from forerun._models.network import ModelInfo

_VERSION = 1  # of this record, and of the programs' inputs and outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    model_info: ModelInfo
    quant: str | None  # as asked for at export
    weight_formats: dict[str, int]
    cache_bytes: int
    end_tokens: frozenset[int]
    sampling: dict[str, Any]  # the generation settings that the model's makers chose
    tokenizer: str | None  # a fingerprint of the vocabulary
    chat_template: str | None  # a fingerprint of the chat template, if there is one

    def to_json(self) -> str:
        fields: dict[str, Any] = dataclasses.asdict(self) | {"end_tokens": sorted(self.end_tokens)}
        info = fields.pop("model_info")
        info["vocabulary"] = info.pop("vocab_size")  # its key in the file
        return json.dumps({"version": _VERSION, **info, **fields})


def read_manifest(path: Path, text: str) -> Manifest:
    try:
        config = Config(path, dict(json.loads(text)))
    except (TypeError, ValueError):
        raise damaged(path, "its description is not a JSON object") from None
    if config.count("version") > _VERSION:
        raise ModelError(f"{path} was exported by a later release of Forerun; upgrade to run it")
    formats, sampling = config.section("weight_formats"), config.section("sampling")
    return Manifest(
        model_info=ModelInfo(
            family=config.text("family"),
            layers=config.count("layers"),
            parameters=config.count("parameters", most=1 << 48),
            vocab_size=config.count("vocabulary"),
            context=config.count("context"),
        ),
        quant=config.text("quant"),
        weight_formats={name: formats.count(name, most=1 << 48) for name in formats.values},
        cache_bytes=config.count("cache_bytes", most=1 << 48),
        end_tokens=frozenset(config.token_ids("end_tokens")),
        sampling=sampling_defaults(sampling, {key: key for key in sampling.values}),
        tokenizer=config.text("tokenizer"),
        chat_template=config.text("chat_template", "") or None,
    )
