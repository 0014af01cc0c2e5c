"""A checkpoint from a manifest in ollama's store: its GGUF weights, and what its Modelfile set."""

import contextlib
import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any

from forerun._errors import ModelError, SettingError
from forerun._formats.adapter_files import is_adapter
from forerun._formats.files import read_json, read_text
from forerun._formats.gguf import GgufFile, read_gguf_parts
from forerun._formats.handles import ModelFiles
from forerun._formats.ollama_store import Manifest, read_manifest
from forerun._models.checkpoint import Checkpoint
from forerun._models.from_gguf import gguf_checkpoint
from forerun._models.ollama_gguf import UNUSED_ENCODER
from forerun._models.retrieval import recipe_of
from forerun._settings.generation import check_settings

# Ollama's parameter -> our setting.
_SETTINGS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "num_predict": "max_tokens",
    "seed": "seed",
    "stop": "stop",
}
_CONTROL = 3  # a token's type
_READ = ("model", "params", "system", "template", "prompt", "license", "projector", "adapter")
_UNUSED = {
    "messages": "ollama's opening messages for it are not applied",
    "draft": "ollama's draft model for it is not used",
}


def open_ollama(path: Path, context: int | None, files: ModelFiles) -> Checkpoint:
    manifest = read_manifest(path, files)
    written = read_gguf_parts(manifest.weights, files)
    checkpoint = _with_projector(gguf_checkpoint(written, context), manifest, written)
    file = checkpoint.files
    assert isinstance(file, GgufFile)
    parameters: dict[str, Any] = {}
    for blob in manifest.layers.get("params", ()):
        parameters |= read_json(blob, files)
    sampling, unused = _settings(parameters)
    # As end tokens, the marks of turns still count when a request has stop strings of its own.
    ends = _control_tokens(file, sampling.get("stop", ()))
    if stops := tuple(stop for stop in sampling.pop("stop", ()) if stop not in ends):
        sampling["stop"] = stops
    texts = [read_text(blob, files) for blob in manifest.layers.get("system", ())]
    system = texts[-1] if texts and texts[-1].strip() else None
    notes = [] if recipe_of(checkpoint) else _chat_notes(manifest, file, system)
    others = (kind for kind in manifest.layers if kind not in _READ)
    notes += [_UNUSED.get(kind, f"ollama's layer {kind!r} is not applied") for kind in others]
    if unused:
        notes.append(f"these parameters of ollama's are not applied: {', '.join(unused)}")
    return dataclasses.replace(
        checkpoint,
        end_tokens=checkpoint.end_tokens.union(ends.values()),
        sampling=checkpoint.sampling | sampling,
        notes=(*checkpoint.notes, *notes),
        system=system,
        adapter=_adapter(manifest, files),
    )


def _with_projector(checkpoint: Checkpoint, manifest: Manifest, written: GgufFile) -> Checkpoint:
    projector: Path | GgufFile | None = manifest.layer("projector")
    notes = checkpoint.notes
    if not projector and UNUSED_ENCODER in notes:
        from forerun._models.ollama_mmproj import inner_mmproj

        if projector := inner_mmproj(written, checkpoint.family.gguf.architecture):
            hears = any(name.startswith("a.") for name in written.tensors)
            notes = tuple(note for note in notes if note != UNUSED_ENCODER)
            notes += ("the encoder for sound in its file is not used",) * hears
    return dataclasses.replace(checkpoint, projector=projector, notes=notes)


def _adapter(manifest: Manifest, files: ModelFiles) -> Path | None:
    """Without its adapter it would be another model, so one that cannot be used is an error."""
    blobs = manifest.layers.get("adapter", [])
    if len(blobs) > 1:
        raise ModelError(
            f"{manifest.source} has several LoRA adapters, and a request can use only one; merge "
            "them into the weights, or name its base model"
        )
    if blobs and not (files.exists(blobs[0]) and is_adapter(blobs[0], files)):
        raise ModelError(
            f"the LoRA adapter of {manifest.source} is missing, damaged or older than GGUF; pull "
            "or create the model again with a current ollama"
        )
    return manifest.layer("adapter")


def _settings(parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Also lists the parameters for which we have no setting, or none with that value."""
    settings, unused = dict[str, Any](), []
    for key, value in parameters.items():
        if key in ("num_predict", "seed") and value == -1:  # no limit, and a fresh seed
            continue
        with contextlib.suppress(KeyError, SettingError):
            settings |= check_settings({_SETTINGS[key]: value})
            continue
        unused.append(f"{json.dumps(key)[1:-1]} {json.dumps(value)}")
    return settings, unused


def _control_tokens(file: GgufFile, texts: tuple[str, ...]) -> dict[str, int]:
    tokens, types = (file.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if not (texts and isinstance(tokens, list) and isinstance(types, list)):
        return {}
    pairs = enumerate(zip(tokens, types, strict=False))
    return {token: id for id, (token, type) in pairs if type == _CONTROL and token in texts}


def _chat_notes(manifest: Manifest, file: GgufFile, system: str | None) -> list[str]:
    notes, layers = [], manifest.layers
    if system:
        start = textwrap.shorten(system, 80, placeholder=" ...")
        notes.append(f"a chat with no system message gets ollama's for this model ({start!r})")
    if "tokenizer.chat_template" not in file.metadata:
        notes.append(
            "its file has no chat template, and ollama's own is not applied; a chat needs the "
            "original model as the tokenizer option"
        )
    elif layers.keys() & {"template", "prompt"}:
        notes.append("ollama's Go template is not applied; the model's own chat template is")
    return notes
