"""A prompt in the forms that the engine needs."""

import array

from forerun._cache.hashes import PageHashes


class SharedPrompt:
    """What a prompt's samples share. Made on the caller's thread, since that reads every token."""

    def __init__(self, tokens: list[int], salt: bytes, page_tokens: int) -> None:
        self.tokens = tokens  # never changed
        self.salt = salt  # it shares cached work with the prompts that have the same salt
        self.packed = array.array("i", tokens)
        self._page_tokens, self._hashes = page_tokens, PageHashes(salt)
        self._hashes.chain(self.packed, page_tokens)

    def hashes(self, page_tokens: int | None = None) -> PageHashes:
        """For one sequence to extend. An exported program's draft model has other pages than it."""
        if page_tokens in (None, self._page_tokens):
            return self._hashes.copy()
        return PageHashes(self.salt)
