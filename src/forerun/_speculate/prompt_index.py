"""The n-gram index of prompts, in blocks that samples and later turns share."""

import weakref
from collections import OrderedDict

from forerun._cache.prompt import SharedPrompt
from forerun._speculate.suffixes import SuffixIndex

BLOCK_TOKENS = 2048
OVERLAP = 32  # tokens from before its start, so that a match goes on from one block to the next


class Block:
    """A part of a prompt and its index, which never changes once it is ready."""

    def __init__(self, tokens: list[int]) -> None:
        self.index = SuffixIndex()
        self._unread = tokens[::-1]

    @property
    def ready(self) -> bool:
        return not self._unread

    def build(self, most: int) -> int:
        """Indexes more of its tokens, and returns how many."""
        count = min(most, len(self._unread))
        for _ in range(count):
            self.index.append(self._unread.pop())
        return count


class PromptIndex:
    """Finds blocks by their tokens. They are built a little at a time, between steps."""

    def __init__(self, kept_tokens: int) -> None:
        self._blocks = weakref.WeakValueDictionary[bytes, Block]()
        self._kept = OrderedDict[bytes, Block]()  # for later turns; least recently used first
        self._most_kept = 1 + kept_tokens // BLOCK_TOKENS
        self._unbuilt: list[weakref.ref[Block]] = []

    def blocks(self, prompt: SharedPrompt) -> list[tuple[int, Block]]:
        """Each with its first position. A block lives for at least as long as it is held."""
        found, length = [], len(prompt.tokens)
        for start in range(0, length, BLOCK_TOKENS):
            first, stop = max(0, start - OVERLAP), start + BLOCK_TOKENS
            key = prompt.packed[first:stop].tobytes()
            if (block := self._blocks.get(key)) is None:
                block = self._blocks[key] = Block(prompt.tokens[first:stop])
                self._unbuilt.append(weakref.ref(block))
            # The next turn has another last block. A salt means that nothing is to be kept.
            if stop <= length and not prompt.salt:
                self._kept[key] = block
                self._kept.move_to_end(key)
                if len(self._kept) > self._most_kept:
                    self._kept.popitem(last=False)
            found.append((first, block))
        return found

    def build(self, tokens: int) -> None:
        """The newest blocks come first: a short prompt's before a long one's, and its end first."""
        while tokens and self._unbuilt:
            if (block := self._unbuilt[-1]()) and not block.ready:
                tokens -= block.build(tokens)
            else:
                self._unbuilt.pop()
