"""The resume state: which job an output belongs to. It is written once, before any record."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from forerun import ForerunError
from forerun._api.fetching import fetch_model
from forerun._batch.reading import Input
from forerun._batch.requests import Recipe
from forerun._formats.atomic import explaining_writes, replacing
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program, locate, weights_beside
from forerun._progress import wanted
from forerun._settings.options import LoadOptions, resolve_options
from forerun._text.beside import tokenizer_folder

_FORMAT, _VERSION = "forerun-batch", 1
# Other options, and the settings named here, change how answers are computed but not what they are.
_BINDING_OPTIONS = ("quant", "dtype", "context", "kv_cache")
_FREE_SETTINGS = ("speculate", "lookahead", "accumulate_tokens")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.*")
_MODEL_FILES = ("*.safetensors", "config.json", "generation_config.json", *_TOKENIZER_FILES)
_SAMPLES, _SAMPLE_BYTES = 256, 16384  # read from each file, however large it is


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    seed: int
    input: str
    model: str
    flags: dict[str, Any]  # only those given, so that a later release may have more

    def difference(self, other: "State") -> str | None:
        """How this job, which was started earlier, differs from the other."""
        if self.input != other.input:
            return "other input"
        if self.model != other.model:
            return "another model or tokenizer"
        for name in self.flags | other.flags:
            # As text, since the order of a schema's keys matters.
            was, now = (json.dumps(state.flags.get(name)) for state in (self, other))
            if was != now:
                flag = "--" + name.replace("_", "-")
                if name not in self.flags:
                    return f"no {flag}"
                return f"{flag} {was}" if len(was) < 60 else f"another {flag}"
        return None if self.seed == other.seed else f"--seed {self.seed}"


def describe(recipe: Recipe, source: Input) -> State:
    assert recipe.seed is not None
    defaults, options = LoadOptions(), recipe.options
    flags = {name: value for name, value in recipe.settings.items() if name not in _FREE_SETTINGS}
    for name in _BINDING_OPTIONS:
        if name in options and options[name] != getattr(defaults, name):
            flags[name] = options[name]
    if recipe.raw:
        flags["raw"] = True
    if recipe.system is not None:
        flags["system"] = recipe.system
    return State(seed=recipe.seed, input=source.digest, model=fingerprint(recipe), flags=flags)


def fingerprint(recipe: Recipe) -> str:
    """A digest of the model's files that ignores their path. It downloads them if need be."""
    progress = wanted(recipe.options.get("progress"))
    options = resolve_options({**recipe.options, "progress": progress, "draft_model": None})
    files = _files(model := fetch_model(recipe.model, options), _MODEL_FILES)
    if tokenizer := recipe.options.get("tokenizer"):
        files += _files(locate(tokenizer, progress=progress, weights=False), _TOKENIZER_FILES)
    elif is_program(model):
        files += _files(tokenizer_folder(model), _TOKENIZER_FILES)
    digest = hashlib.sha256()
    for path in files:
        with ModelFiles() as handles:
            file = handles.open(path)
            digest.update(file.size.to_bytes(8))
            for start in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
                digest.update(file.read(start, _SAMPLE_BYTES))
    return digest.hexdigest()


def _files(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    if path.is_dir():
        return [file for pattern in patterns for file in sorted(path.glob(pattern))]
    weights = weights_beside(path)
    return [path, weights] if weights.is_file() else [path]


def state_path(output: Path) -> Path:
    real = Path(os.path.realpath(output))
    return real.with_name(f"{real.name}.resume")


def read_state(path: Path) -> State | None:
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        stored = None
    if isinstance(stored, dict) and stored.get("format") == _FORMAT:
        match stored:
            case {"version": int(version)} if version > _VERSION:
                raise ForerunError(f"{path} is from a later release of Forerun; upgrade to go on")
            case {
                "seed": int(seed),
                "input": str(input),
                "model": str(model),
                "flags": dict(flags),
            }:
                return State(seed=seed, input=input, model=model, flags=flags)
    raise ForerunError(f"{path} is damaged, or is not a job's resume state; name another OUT")


def write_state(path: Path, state: State) -> None:
    stored = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(state)}
    # We hold the output's lock, so a fixed name is safe. It overwrites what a killed run left.
    with explaining_writes(path), replacing(path, path.with_name(f".{path.name}.partial")) as new:
        new.write_text(json.dumps(stored, indent=2) + "\n")
