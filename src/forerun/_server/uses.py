"""Refuses a request whose model is made for something else."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun._server.errors import ApiError
from forerun._server.fields import Use

_NAMES_SHOWN = 5


class _Words(NamedTuple):
    noun: str
    verb: str
    routes: str


_WORDS: dict[Use, _Words] = {
    "embedding": _Words("an embedding model", "embed", "/v1/embeddings or /api/embed"),
    "rerank": _Words("a reranker", "rerank", "/v1/rerank"),
    "completion": _Words("a language model", "chat or write text", "a route for chats or texts"),
}


def uses_among(capabilities: Sequence[str]) -> list[Use]:
    """The first is what the model is made for: a language model that embeds writes badly."""
    return [use for use in _WORDS if use in capabilities]


def wrong_use(name: str, own: Use, asked: Use, others: Sequence[str]) -> ApiError:
    """`others` name the models that can do what was asked."""
    remedy = f"start the server with {_WORDS[asked].noun} too (-m may be repeated)"
    if others:
        remedy = f"ask for {' or '.join(map(repr, others[:_NAMES_SHOWN]))}"
    return ApiError(
        f"{name} is {_WORDS[own].noun}, and cannot {_WORDS[asked].verb}; use it with "
        f"{_WORDS[own].routes}, or {remedy}",
        "model",
        code="model_not_capable",
    )
