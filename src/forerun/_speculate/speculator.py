"""Makes each request's drafter, and keeps what outlasts a request."""

from collections.abc import Container

from forerun._backends.protocol import Feature, Sampling
from forerun._settings.generation import GenerationSettings
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.auto import AutoDrafter, CostlyDrafter
from forerun._speculate.costs import PassCosts
from forerun._speculate.draft_model import DraftModel, ModelDrafter
from forerun._speculate.lookahead import LOOKAHEAD_RATES, LookaheadDrafter
from forerun._speculate.ngram import NGRAM_RATES, NgramDrafter
from forerun._speculate.protocol import Drafter


class Speculator:
    def __init__(self, draft_model: DraftModel | None, lacks: Container[Feature]) -> None:
        self.draft_model, self._lacks = draft_model, lacks
        self.costs = PassCosts()
        self._ngram_rates = AcceptanceRates.for_model(NGRAM_RATES)
        self._lookahead_rates = AcceptanceRates.for_model(LOOKAHEAD_RATES)

    def drafter(
        self, settings: GenerationSettings, sampling: Sampling, prompt_length: int, salt: bytes
    ) -> Drafter | None:
        mode = settings.speculate
        if mode == "off" or "rewinding" in self._lacks:
            return None
        ngram = NgramDrafter(self._ngram_rates.for_request(), always=mode == "ngram")
        costly: dict[str, CostlyDrafter] = {}
        if "trees" not in self._lacks:
            rates = self._lookahead_rates.for_request()
            costly["lookahead"] = LookaheadDrafter(settings.lookahead, rates)
        if self.draft_model:
            costly["draft"] = ModelDrafter(self.draft_model, sampling, prompt_length, salt)
        if mode == "auto":
            return AutoDrafter(ngram, list(costly.values()))
        return ngram if mode == "ngram" else costly[mode]

    @property
    def reads(self) -> int:
        """How often drafting has waited for a device."""
        return self.draft_model.reads if self.draft_model else 0

    def forget(self, salt: bytes) -> None:
        if self.draft_model:
            self.draft_model.cache.forget(salt)
