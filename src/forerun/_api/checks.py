"""Checks a request's settings and token ids against the model that is loaded."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from forerun._errors import SettingError
from forerun._settings.generation import GenerationSettings, resolve_settings
from forerun._settings.sizes import require_at_most

if TYPE_CHECKING:
    from forerun._api.runtime import Runtime


def checked_settings(
    runtime: "Runtime", layers: Sequence[Mapping[str, object]]
) -> GenerationSettings:
    """Later layers override earlier ones, and all of them the model's defaults."""
    vocabulary = runtime.info.vocabulary
    for layer in layers:
        if isinstance(given := layer.get("logit_bias"), Mapping):
            require_at_most("logit_bias", len(given), vocabulary, "token ids")
    settings = resolve_settings(runtime.defaults, *layers)
    _require_known(max(settings.logit_bias or [0]), vocabulary, " in logit_bias")
    if runtime.suppressed:
        biases = dict.fromkeys(runtime.suppressed, -100.0) | (settings.logit_bias or {})
        settings = replace(settings, logit_bias=biases)
    if settings.speculate == "draft" and not runtime.options.draft_model:
        raise SettingError('speculate="draft" needs a model loaded with draft_model')
    if settings.speculate == "head" and not runtime.info.draft_head:
        remedy = "make one with `forerun tune`, or name one with draft_head"
        if runtime.info.backend not in ("native", "torch"):
            remedy = "an exported program has none, so load the model that it came from"
        elif runtime.options.draft_head:
            remedy = 'load the model without draft_head="none"'
        raise SettingError(f'speculate="head" needs a draft head; {remedy}')
    if settings.speculate not in ("auto", "off"):
        runtime.require("rewinding", f'speculate="{settings.speculate}"')
    if settings.speculate == "lookahead" or any(layer.get("lookahead") for layer in layers):
        runtime.require("trees", "lookahead", setting="lookahead")
    if settings.logprobs is not None:
        runtime.require("logits", "logprobs", setting="logprobs")
    if settings.logprobs and settings.logprobs > vocabulary:
        return replace(settings, logprobs=vocabulary)
    return settings


def checked_ids(given: Any, vocabulary: int, complaint: str) -> list[int]:
    items = given.tolist() if hasattr(given, "tolist") else given  # arrays and tensors
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise SettingError(f"{complaint}, not {type(given).__name__}")
    for item in items:
        if type(item) is not int and (type(item) is bool or not isinstance(item, numbers.Integral)):
            raise SettingError(f"{complaint}, not a list with {type(item).__name__} in it")
    ids = [int(item) for item in items]
    _require_known(min(ids, default=0), vocabulary)
    _require_known(max(ids, default=0), vocabulary)
    return ids


def _require_known(token: int, vocabulary: int, place: str = "") -> None:
    if not 0 <= token < vocabulary:
        raise SettingError(
            f"token id {token}{place} is out of range; this model's ids are 0 to {vocabulary - 1}"
        )
