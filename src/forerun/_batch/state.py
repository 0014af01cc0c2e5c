"""The resume state: which job an output belongs to. It is written once, before any record."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from forerun import ForerunError
from forerun._batch.fingerprints import Fingerprints
from forerun._batch.reading import Input
from forerun._batch.requests import Recipe
from forerun._formats.atomic import explaining_writes, replacing
from forerun._settings.options import NO_HEAD, LoadOptions

_FORMAT, _VERSION = "forerun-batch", 1
# Other options, and the settings named here, change how answers are computed but not what they are.
_BINDING_OPTIONS = ("quant", "dtype", "context", "kv_cache", "image_max_tokens")
_FREE_SETTINGS = ("speculate", "lookahead", "accumulate_tokens")


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    seed: int
    input: str
    model: str
    flags: dict[str, Any]  # only those given, so that a later release may have more
    companions: str | None = None  # the first releases did not record them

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
        if self.companions not in (None, other.companions):
            return "other files beside the model's weights, such as its pooling or its mmproj"
        return None if self.seed == other.seed else f"--seed {self.seed}"


def describe(recipe: Recipe, source: Input, files: Fingerprints) -> State:
    assert recipe.seed is not None
    defaults, options = LoadOptions(), recipe.options
    flags = {name: value for name, value in recipe.settings.items() if name not in _FREE_SETTINGS}
    if "lora" in flags:
        flags["use_lora"] = flags.pop("lora")
    if files.adapters:  # among the flags, so that a release that has no adapters refuses the job
        flags["lora"] = files.adapters
    if options.get("mmproj") == NO_HEAD:
        flags["mmproj"] = NO_HEAD
    for name in _BINDING_OPTIONS:
        if name in options and options[name] != getattr(defaults, name):
            flags[name] = options[name]
    if recipe.raw:
        flags["raw"] = True
    if recipe.system is not None:
        flags["system"] = recipe.system
    return State(
        seed=recipe.seed,
        input=source.digest,
        model=files.model,
        flags=flags,
        companions=files.companions,
    )


def state_path(output: Path) -> Path:
    return Path(f"{os.path.realpath(output)}.resume")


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
            } if isinstance(others := stored.get("companions"), str | None):
                return State(seed=seed, input=input, model=model, flags=flags, companions=others)
    raise ForerunError(f"{path} is damaged, or is not a job's resume state; name another OUT")


def write_state(path: Path, state: State) -> None:
    stored = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(state)}
    # We hold the output's lock, so a fixed name is safe. It overwrites what a killed run left.
    with explaining_writes(path), replacing(path, path.with_name(f".{path.name}.partial")) as new:
        new.write_text(json.dumps(stored, indent=2) + "\n", "utf-8", newline="\n")
