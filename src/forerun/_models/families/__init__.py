"""One file for each family of models. A file here is found by itself, and defines `FAMILY`."""

import functools
import importlib
import sys
from pathlib import Path
from typing import NamedTuple

from forerun._models.family import Family


class RerankerForm(NamedTuple):
    """A family's reranker is a language model that answers a question about a pair.

    The family's file has this as `RERANKER`.
    """

    name: str  # a pattern that such a model's name has
    template: str  # with {query} and {document}
    answers: tuple[str, str]  # the tokens for a match and for none


@functools.cache
def all_families() -> list[Family]:
    names = sorted(file.stem for folder in __path__ for file in Path(folder).glob("[a-z]*.py"))
    return [importlib.import_module(f"{__name__}.{name}").FAMILY for name in names]


def hf_family(model_type: object) -> Family | None:
    return next((family for family in all_families() if model_type in family.hf.model_types), None)


def gguf_family(architecture: object) -> Family | None:
    """Several families may be written as one architecture. It is read as the one of that name."""
    fitting = [family for family in all_families() if family.gguf.architecture == architecture]
    return min(fitting, key=lambda family: family.name != architecture, default=None)


def reranker_form(family: Family) -> RerankerForm | None:
    return getattr(sys.modules.get(f"{__name__}.{family.name}"), "RERANKER", None)
