"""Closes a thought that has used its tokens, by leaving the model no other choice."""

from typing import TYPE_CHECKING

from forerun._backends.protocol import Draft
from forerun._text.reasoning import ReasoningSplitter
from forerun._text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forerun._text.grammar_matcher import GrammarMatcher


class ThoughtLimit:
    """Stands in for the output's grammar, if there is one, for as long as `is_active`.

    `then` is forced after the thought's closing. The splitter has to see each token before the next
    mask is asked for.
    """

    def __init__(
        self,
        limit: int,
        splitter: ReasoningSplitter,
        grammar: "GrammarMatcher | None",
        vocabulary: Vocabulary,
        vocab_size: int,
        then: str,
    ) -> None:
        self._limit, self._splitter, self._grammar = limit, splitter, grammar
        self._vocabulary, self._then = vocabulary, then
        self._mask_bytes = 4 * -(-vocab_size // 32)
        self._everything = ((1 << vocab_size) - 1).to_bytes(self._mask_bytes, "little")
        self._closing: list[int] = []  # the tokens that are still to be forced

    @property
    def is_active(self) -> bool:
        return bool(self._closing) or self._splitter.may_think

    @property
    def can_look_ahead(self) -> bool:
        return self._room() > 1 and (self._grammar is None or self._grammar.can_look_ahead)

    def mask(self) -> bytes:
        allowed = self._grammar.mask() if self._grammar else self._everything
        if not self._closing and self._splitter.is_thinking and self._room() <= 0:
            closing = self._vocabulary.encode_continuation(self._splitter.closing() + self._then)
            # A grammar first has the model finish the character that it is writing.
            if allowed[closing[0] // 8] >> closing[0] % 8 & 1:
                self._closing = closing
                self._splitter.stop_counting()
        if self._closing:
            return (1 << self._closing[0]).to_bytes(self._mask_bytes, "little")
        return allowed

    def advance(self, token: int) -> bool:
        del self._closing[:1]
        return self._grammar is not None and self._grammar.advance(token)

    def forced(self) -> list[int]:
        return self._grammar.forced() if self._grammar else []

    def masks_after(self, draft: Draft) -> dict[int, bytes]:
        """Leaves out each guess after which the closing may be due."""
        depths = {-1: 0}
        for index, parent in enumerate(draft.parents[: draft.guesses]):
            depths[index] = depths[parent] + 1
        masks = dict.fromkeys(range(draft.guesses), self._everything)
        if self._grammar:
            masks = self._grammar.masks_after(draft)
        return {index: mask for index, mask in masks.items() if depths[index] < self._room()}

    def _room(self) -> int:
        return self._limit - self._splitter.tokens_at_most
