"""Makes each request's drafter, and keeps what outlasts a request."""

from forerun._backends.protocol import Capabilities, Sampling
from forerun._cache.prompt import SharedPrompt
from forerun._settings.generation import GenerationSettings
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.auto import AutoDrafter, CostlyDrafter
from forerun._speculate.costs import PassCosts
from forerun._speculate.draft_model import DraftModel
from forerun._speculate.head_drafter import HEAD_RATES, HeadDrafter
from forerun._speculate.head_runner import HeadRunner
from forerun._speculate.lookahead import LOOKAHEAD_RATES, LookaheadDrafter
from forerun._speculate.model_drafter import MODEL_RATES, ModelDrafter
from forerun._speculate.ngram import NGRAM_RATES, NgramDrafter
from forerun._speculate.prompt_index import BLOCK_TOKENS, OVERLAP, PromptIndex
from forerun._speculate.protocol import Drafter

_SHORT_PROMPT = 2 * OVERLAP  # each sample indexes such a prompt itself
_INDEXED_A_STEP = 256  # tokens of each prompt


class Speculator:
    def __init__(
        self,
        draft_model: DraftModel | None,
        capabilities: Capabilities,
        head: HeadRunner | None = None,
    ) -> None:
        self._head = head
        self.draft_model, self._lacks = draft_model, capabilities.lacks
        self.costs = PassCosts()
        self._prompts = PromptIndex(capabilities.cache.tokens)
        self._ngram_rates = AcceptanceRates.for_model(NGRAM_RATES)
        self._lookahead_rates = AcceptanceRates.for_model(LOOKAHEAD_RATES)
        self._model_rates = AcceptanceRates.for_model(MODEL_RATES)
        self._head_rates = AcceptanceRates.for_model(HEAD_RATES)

    def drafter(
        self, settings: GenerationSettings, sampling: Sampling, prompt: SharedPrompt
    ) -> Drafter | None:
        mode = settings.speculate
        if mode == "off" or "rewinding" in self._lacks:
            return None
        if mode == "ngram":
            return self._ngram(prompt, always=True)
        costly: dict[str, CostlyDrafter] = {}
        if "trees" not in self._lacks:
            rates = self._lookahead_rates.for_request()
            costly["lookahead"] = LookaheadDrafter(settings.lookahead, rates)
        if self.draft_model:
            rates = self._model_rates.for_request()
            costly["draft"] = ModelDrafter(self.draft_model, rates, sampling, prompt)
        ngram = self._ngram(prompt, always=False) if mode == "auto" else None
        if self._head:
            costly["head"] = HeadDrafter(self._head, self._head_rates.for_request(), ngram)
        return AutoDrafter(ngram, list(costly.values())) if ngram else costly[mode]

    def guess(self) -> None:
        """Does the work for every drafter that answered ASK_AGAIN."""
        if self.draft_model:
            self.draft_model.guess()
        if self._head:
            self._head.guess()

    def catch_up(self, running: int, *, after_prefill: bool) -> None:
        """Reads a chunk of the prompts for the drafters, after a step of `running` sequences."""
        self._prompts.build(_INDEXED_A_STEP, BLOCK_TOKENS if after_prefill else 0)
        if self.draft_model:
            self.draft_model.prefill(running)

    @property
    def reads(self) -> int:
        """How often drafting has waited for a device."""
        return sum(runner.reads for runner in (self.draft_model, self._head) if runner)

    def forget(self, salt: bytes) -> None:
        if self.draft_model:
            self.draft_model.cache.forget(salt)

    def _ngram(self, prompt: SharedPrompt, *, always: bool) -> NgramDrafter:
        rates, length = self._ngram_rates.for_request(), len(prompt.tokens)
        if length <= _SHORT_PROMPT:
            return NgramDrafter(rates, always=always)
        return NgramDrafter(rates, self._prompts.blocks(prompt), length - OVERLAP, always=always)
