"""The n-gram index of prompts, in blocks that samples and later turns share."""

import itertools
import weakref
from collections import OrderedDict

from forerun._cache.prompt import SharedPrompt
from forerun._speculate.suffixes import SuffixIndex

BLOCK_TOKENS = 2048  # every block costs each new token a lookup
_SMALL_BLOCK_TOKENS = 512  # for a prompt's end, so that prompts that part there still share most
OVERLAP = 32  # tokens from before its start, so that a match goes on from one block to the next


class Block:
    """A part of a prompt and its index, which never changes once it is ready."""

    def __init__(self, tokens: list[int]) -> None:
        self.index, self.size = SuffixIndex(), len(tokens)
        self._unread = tokens[::-1]
        self.failure: Exception | None = None  # for the drafters that hold it to raise

    @property
    def ready(self) -> bool:
        return not self._unread

    def build(self, most: int) -> int:
        """Indexes more of its tokens, and returns how many."""
        count = min(most, len(self._unread))
        try:
            for _ in range(count):
                self.index.append(self._unread.pop())
        except Exception as error:
            self.failure, self._unread = error.with_traceback(None), []
        return count


class PromptIndex:
    """Finds blocks by their tokens. They are built a little at a time, between steps."""

    def __init__(self, kept_tokens: int) -> None:
        self._blocks = weakref.WeakValueDictionary[bytes, Block]()
        self._found = weakref.WeakKeyDictionary[SharedPrompt, list[tuple[int, Block]]]()
        self._kept = OrderedDict[bytes, Block]()  # for later turns; least recently used first
        self._room = kept_tokens + BLOCK_TOKENS
        self._unbuilt: list[list[weakref.ref[Block]]] = []  # of each prompt, the oldest first

    def blocks(self, prompt: SharedPrompt) -> list[tuple[int, Block]]:
        """Each with its first position. A block lives for at least as long as it is held."""
        if prompt not in self._found:
            self._found[prompt] = self._find(prompt)
        return self._found[prompt]

    def _find(self, prompt: SharedPrompt) -> list[tuple[int, Block]]:
        found, new, length = [], [], len(prompt.tokens)
        large = length - length % BLOCK_TOKENS
        starts = [*range(0, large, BLOCK_TOKENS), *range(large, length, _SMALL_BLOCK_TOKENS)]
        for start, stop in itertools.pairwise([*starts, length]):
            first = max(0, start - OVERLAP)
            key = prompt.packed[first:stop].tobytes()
            if (block := self._blocks.get(key)) is None or block.failure:
                block = self._blocks[key] = Block(prompt.tokens[first:stop])
                new.append(weakref.ref(block))
            # The next turn has another last block. Of a private prompt nothing is kept.
            if stop - start >= _SMALL_BLOCK_TOKENS and not prompt.sharing.private:
                self._keep(key, block)
            found.append((first, block))
        if new:
            self._unbuilt.append(new)
        return found

    def build(self, each: int, newest: int = 0) -> None:
        """Indexes `each` tokens of every prompt, from its end, and `newest` more of the newest."""
        for blocks in reversed(self._unbuilt):
            tokens, newest = each + newest, 0
            while tokens and blocks:
                if block := blocks[-1]():
                    tokens -= block.build(tokens)
                if not block or block.ready:
                    blocks.pop()
        self._unbuilt = [blocks for blocks in self._unbuilt if blocks]

    def _keep(self, key: bytes, block: Block) -> None:
        if self._kept.pop(key, None) is None:
            self._room -= block.size
        self._kept[key] = block
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1].size
