"""An adapter that is named as the model stands for its base model, with itself applied."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from forerun._errors import ModelError, SettingError
from forerun._formats.adapter_files import NoBase, base_of, is_adapter, no_base
from forerun._formats.files import read_json
from forerun._formats.folder_names import TEMPLATE_FILES, TOKENIZER_FILES
from forerun._formats.handles import ModelFiles
from forerun._formats.hub_errors import NotOnHub
from forerun._formats.mmproj_files import holds_mmproj
from forerun._settings.options import LoadOptions
from forerun._text import from_folder
from forerun._text.markers import settle_markers
from forerun._text.vocabulary import Vocabulary


class OnlyAnMmproj(ModelError):
    """What was named as a model is a picture encoder."""


def with_base(
    name: str, path: Path, options: LoadOptions, files: ModelFiles, find: Callable[[str], Path]
) -> tuple[Path, LoadOptions]:
    """A model comes back as it is. `find` gives the path of a source."""
    if not is_adapter(path, files):
        if holds_mmproj(path, files):
            raise OnlyAnMmproj(
                f"{name} is a picture encoder, not a model; name its model, which finds it in its "
                "own folder or takes it as mmproj"
            )
        return path, options
    if options.lora:
        raise SettingError(
            f"{name} is a LoRA adapter, and the lora option names more; name its base as the "
            "model, and give lora a mapping with all the adapters"
        )
    source = base_of(name, path, files)
    try:
        base = find(source)
    except NotOnHub:
        problem = f"needs {source}, which is no path here and no model on Hugging Face open to you"
        raise no_base(name, problem) from None
    except ModelError as error:
        error.args = (f"{name} is a LoRA adapter that needs its base model: {error}",)
        raise
    if is_adapter(base, files):
        raise no_base(name, f"names another adapter, {source}, as its base model")
    if _is_for_training(base, files):
        raise NoBase(
            f"{name} is a LoRA adapter for {source}, whose bitsandbytes weights cannot be read; "
            "name the model that they were made from, and give the adapter as the lora option"
        )
    saved = any(os.path.lexists(path / file) for file in (*TOKENIZER_FILES, *TEMPLATE_FILES))
    tokenizer = options.tokenizer or (str(path) if saved else None)
    return base, dataclasses.replace(options, lora=str(path), tokenizer=tokenizer)


def _is_for_training(base: Path, files: ModelFiles) -> bool:
    """QLoRA's adapters often name a copy of their base in four bits."""
    config = read_json(base / "config.json", files, optional=True) if base.is_dir() else {}
    quantization = config.get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") == "bitsandbytes"


def refuse_adapter(name: str, path: Path, files: ModelFiles) -> None:
    """Where only a whole model will do."""
    if is_adapter(path, files):
        raise ModelError(
            f"{name} is a LoRA adapter, and a whole model is needed here; name its base model, or "
            "merge the two with PEFT's merge_and_unload"
        )


def adapter_vocabulary(
    folder: Path, of_base: Callable[[], Vocabulary], files: ModelFiles
) -> Vocabulary:
    """The tokenizer and the templates that were saved with an adapter, or else its base's."""
    if files.exists(folder / "tokenizer.json"):
        kept = from_folder.vocabulary_from_folder(folder, files)
        templates = kept.templates or of_base().templates
    else:
        kept = of_base()
        templates = from_folder.folder_templates(folder, files) or kept.templates
    if templates == kept.templates:
        return kept
    return settle_markers(kept.tokenizer, kept.named_tokens, kept.end_tokens, templates)
