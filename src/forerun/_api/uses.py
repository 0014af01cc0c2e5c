"""What a model can be for, and the refusal of one that is made for something else."""

from collections.abc import Collection
from typing import NamedTuple

from forerun._errors import setting_error
from forerun._models.retrieval import UNABLE
from forerun._settings.options import DEFAULT_MODEL


class Use(NamedTuple):
    noun: str
    job: str
    verb: str
    call: str  # in Python
    command: str
    default: str


# A model that has several is made for the first.
USES = {
    "embedding": Use(
        noun="an embedding model",
        job="turns texts into vectors",
        verb="embed",
        call="embed",
        command="embed",
        default="sentence-transformers/all-MiniLM-L6-v2",
    ),
    "rerank": Use(
        noun="a reranker",
        job="scores documents for a query",
        verb="rerank",
        call="rerank",
        command="rerank",
        default="cross-encoder/ms-marco-MiniLM-L6-v2",
    ),
    "completion": Use(
        noun="a language model",
        job="writes text",
        verb="chat, generate or score",
        call="generate",
        command="run",
        default=DEFAULT_MODEL,
    ),
}


def require_use(
    name: str, use: str, able: Collection[str], notes: Collection[str] = (), *, python: bool = False
) -> None:
    """`able` are the model's capabilities. The remedy is a command, or with `python` a call."""
    if use in able:
        return
    own, asked = next(USES[each] for each in USES if each in able), USES[use]
    reasons = "".join(f" ({note})" for note in notes if note.startswith(UNABLE))
    instead, choose = (own.call, "load") if python else (f"`forerun {own.command}`", "name")
    raise setting_error(
        "model",
        f"{name} is {own.noun}, which {own.job} and cannot {asked.verb}{reasons}; use {instead} "
        f"with it, or {choose} {asked.noun} such as {asked.default}",
    )
