"""What a family says of the GGUF files that ollama's own converter writes for it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile
from forerun._formats.tensors import StoredTensor


@dataclasses.dataclass
class OllamaHeader:
    """The header of such a file, while it is being mended."""

    file: GgufFile
    own: dict[str, Any]  # the architecture's metadata, without its prefix
    general: dict[str, Any]  # the rest
    tensors: dict[str, StoredTensor]

    @property
    def lacks_split_rule(self) -> bool:
        return lacks_split_rule(self.general)

    def rename(self, old: str, new: str) -> None:
        """`old` is any part of a name. With a $, it is its end."""
        renamed = (
            dataclasses.replace(tensor, name=f"{name}$".replace(old, new).removesuffix("$"))
            for name, tensor in self.tensors.items()
        )
        self.tensors = {tensor.name: tensor for tensor in renamed}

    def columns(self, ending: str) -> int | None:
        found = (each.shape[-1] for name, each in self.tensors.items() if name.endswith(ending))
        return next(found, None)

    def refuse(self, what: str) -> ModelError:
        return ModelError(
            f"{self.file.path} is ollama's conversion with {what}, which is not supported; pull "
            "it again with a current ollama, or use a GGUF file from Hugging Face"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OllamaForm:
    architecture: str | None = None  # if it is not llama.cpp's
    split_rule: str | None = None  # for a file that lacks one
    mend: Callable[[OllamaHeader], None] = lambda header: None  # makes it as llama.cpp's


def lacks_split_rule(metadata: Mapping[str, Any]) -> bool:
    """The converter writes "default" for a rule that it does not know."""
    kind, rule = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    return kind == "gpt2" and rule in (None, "", "default")
