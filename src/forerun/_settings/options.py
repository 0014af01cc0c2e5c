"""The options of `load`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal, TypedDict

from forerun._errors import SettingError
from forerun._settings.fields import SOURCE, SWITCH, Kind, checked, declare, need, one_of, whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NO_HEAD = "none"  # as the draft_head or mmproj option
_USUAL_BATCH = 32  # a larger batch is no faster on a CPU

Source = str | os.PathLike[str]
Quant = Literal["auto", "q8", "q4", "none"]
KvFormat = Literal["f16", "q8"]


class Options(TypedDict, total=False):
    """The keyword arguments of `load`."""

    quant: Quant
    backend: Literal["auto", "native", "torch"]
    device: Literal["auto", "cpu", "cuda", "mps"]
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    compile: bool | None
    max_autotune: bool
    threads: int | None
    context: int | None
    prefill_chunk: int | None
    max_batch: int | None
    prefix_cache: bool
    cache_bytes: int | None
    disk_cache_bytes: int
    kv_cache: KvFormat
    tokenizer: Source | None
    draft_model: Source | None
    draft_head: Source | Literal[False] | None
    mmproj: Source | Literal[False] | None
    image_max_tokens: int | None
    lora: Source | Mapping[str, Source] | None
    progress: bool | None


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


_BYTES = replace(whole(1, 2**46), parse=parse_bytes, metavar="SIZE")
_DTYPE_NAME = one_of("auto", "float32", "bfloat16", "float16")
# PyTorch's own dtype objects are taken too: they print as "torch.float32".
_DTYPE = replace(_DTYPE_NAME, convert=lambda x: _DTYPE_NAME.convert(str(x).removeprefix("torch.")))
_SOURCE_OR_NONE = replace(SOURCE, convert=lambda x: NO_HEAD if x is False else SOURCE.convert(x))


def _adapters(value: object) -> str | dict[str, str]:
    if not isinstance(value, Mapping):
        return str(SOURCE.convert(value))
    need(all(isinstance(name, str) and name.strip() for name in value))
    return {name: SOURCE.convert(source) for name, source in value.items()}


_ADAPTERS = Kind("a source, or a mapping from names to sources", _adapters, str, "[NAME=]SOURCE")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    quant: Quant = declare(
        "auto",
        one_of("auto", "q8", "q4", "none"),
        "weight format; auto keeps a quantised file as it is and takes float weights to q8",
    )
    backend: str = declare(
        "auto",
        one_of("auto", "native", "torch"),
        "what runs the model; auto is torch on a GPU or for a torch option, else native",
    )
    device: str = declare(
        "auto",
        one_of("auto", "cpu", "cuda", "mps"),
        "where the model runs; auto takes a GPU if the model fits there and passes a trial",
    )
    dtype: str = declare(
        "auto", _DTYPE, "torch backend: float type; auto is 16 bits on a GPU, float32 on the CPU"
    )
    compile: bool | None = declare(
        None, SWITCH, "torch backend: compile the decode step while loading, which takes minutes"
    )
    max_autotune: bool = declare(
        False, SWITCH, "torch backend: compile, and search longer for the fastest kernels"
    )
    threads: int | None = declare(
        None, whole(1, 1024), "compute threads (default: the physical cores available)"
    )
    context: int | None = declare(
        None, whole(2, 2**24), "most tokens in a prompt and its answer (default: the model's own)"
    )
    prefill_chunk: int = declare(256, whole(1), "prompt tokens per pass")
    max_batch: int | None = declare(
        None,
        whole(1, 128),
        f"requests that share a pass (default: {_USUAL_BATCH}; 1 for an .onnx or .pte file)",
    )
    prefix_cache: bool = declare(True, SWITCH, "reuse the work on earlier prompts' beginnings")
    cache_bytes: int | None = declare(
        None, _BYTES, "budget of the KV cache, such as 512M (default: by context and memory)"
    )
    disk_cache_bytes: int = declare(
        0,
        replace(whole(0, 2**46), parse=parse_bytes, metavar="SIZE"),
        "budget of the prefix cache on disk, such as 2G, which outlasts the process and holds "
        "what was typed; 0 keeps nothing there",
    )
    kv_cache: KvFormat = declare(
        "f16",
        one_of("f16", "q8"),
        "format of keys and values; q8 takes about half the memory, on the native backend",
    )
    tokenizer: str | None = declare(None, SOURCE, "take the tokenizer from this source instead")
    draft_model: str | None = declare(
        None, SOURCE, "a smaller model with the same vocabulary, to guess ahead"
    )
    draft_head: str | None = declare(
        None,
        _SOURCE_OR_NONE,
        "a head that guesses from the model's hidden state, or none "
        "(default: the model's own, or one that `forerun tune` left)",
    )
    mmproj: str | None = declare(
        None,
        _SOURCE_OR_NONE,
        "a GGUF file with the picture encoder, or none to load no such encoder "
        "(default: the model's own, or the file beside it)",
    )
    image_max_tokens: int | None = declare(
        None,
        whole(1, 2**16),
        "scale a picture down to at most this many tokens (default: the model's limit, up to 2048)",
    )
    lora: str | dict[str, str] | None = declare(
        None, _ADAPTERS, "a LoRA adapter for every request; or named ones, for requests to choose"
    )
    progress: bool | None = declare(
        None, SWITCH, "show progress bars while loading (default: on a terminal)"
    )

    @property
    def most_sequences(self) -> int:
        return self.max_batch or _USUAL_BATCH


# The options that name a companion of one model, such as its tokenizer.
SOURCE_OPTIONS = [
    field.name for field in fields(LoadOptions) if field.metadata["kind"].metavar == SOURCE.metavar
]


def resolve_options(given: Mapping[str, object]) -> LoadOptions:
    options = LoadOptions(**checked(LoadOptions, given, "option"))
    if options.max_autotune and options.compile is False:
        raise SettingError("max_autotune needs compile, which is turned off; leave one of them out")
    if options.disk_cache_bytes and not options.prefix_cache:
        raise SettingError(
            "disk_cache_bytes needs prefix_cache, which is turned off; leave one of them out"
        )
    if asked := torch_only(options):
        if options.backend == "native":
            raise SettingError(
                f'{asked[0]} needs the torch backend, not backend="native"; leave one of them out'
            )
        if native := native_only(options):
            raise SettingError(
                f"{native[0]} runs only on the native backend, but {asked[0]} asks for "
                "the torch backend; leave one of them out"
            )
    return options


def native_only(options: LoadOptions) -> list[str]:
    """The options given that rule out the torch backend."""
    asked = {
        # That backend rounds more coarsely, so it has to be asked for.
        f'quant="{options.quant}"': options.quant in ("q8", "q4") and not torch_only(options),
        f'kv_cache="{options.kv_cache}"': options.kv_cache != "f16",
        "disk_cache_bytes": options.disk_cache_bytes > 0,
        "mmproj": options.mmproj not in (None, NO_HEAD),
        "image_max_tokens": options.image_max_tokens,
        "lora": options.lora,
    }
    return [name for name, given in asked.items() if given]


def torch_only(options: LoadOptions) -> list[str]:
    """The options given that only the torch backend can honour."""
    asked = {
        'backend="torch"': options.backend == "torch",
        f'device="{options.device}"': options.device not in ("auto", "cpu"),
        f'dtype="{options.dtype}"': options.dtype != "auto",
        "compile": options.compile,
        "max_autotune": options.max_autotune,
    }
    return [name for name, given in asked.items() if given]
