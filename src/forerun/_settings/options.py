"""The options of `load`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from forerun._settings.fields import SOURCE, SWITCH, checked, declare, one_of, whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Source = str | os.PathLike[str]
Quant = Literal["auto", "q8", "q4", "none"]


class Options(TypedDict, total=False):
    """The keyword arguments of `load`."""

    quant: Quant
    backend: Literal["auto", "native"]
    device: Literal["auto", "cpu"]
    threads: int | None
    context: int | None
    prefill_chunk: int | None
    prefix_cache: bool
    cache_bytes: int | None
    tokenizer: Source | None
    draft_model: Source | None
    progress: bool | None


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])i?)?B?", text, re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * 1024 ** " KMG".index((match[2] or " ").upper()))


_BYTES = replace(whole(1, 2**46), parse=_parse_bytes, metavar="SIZE")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    quant: Quant = declare(
        "auto",
        one_of("auto", "q8", "q4", "none"),
        "weight format; auto keeps a quantised file as it is and takes float weights to q8",
    )
    backend: str = declare("auto", one_of("auto", "native"), "what runs the model")
    device: str = declare("auto", one_of("auto", "cpu"), "where the model runs")
    threads: int | None = declare(
        None, whole(1, 1024), "compute threads (default: the physical cores available)"
    )
    context: int | None = declare(
        None, whole(2, 2**24), "most tokens in a prompt and its answer (default: the model's own)"
    )
    prefill_chunk: int = declare(256, whole(1), "prompt tokens per pass")
    prefix_cache: bool = declare(True, SWITCH, "reuse the work on earlier prompts' beginnings")
    cache_bytes: int | None = declare(
        None, _BYTES, "budget of the KV cache, such as 512M (default: by context and memory)"
    )
    tokenizer: str | None = declare(None, SOURCE, "take the tokenizer from this source instead")
    draft_model: str | None = declare(
        None, SOURCE, "a smaller model with the same vocabulary, to guess ahead"
    )
    progress: bool | None = declare(
        None, SWITCH, "show progress bars while loading (default: on a terminal)"
    )


def resolve_options(given: Mapping[str, object]) -> LoadOptions:
    return LoadOptions(**checked(LoadOptions, given, "option"))
