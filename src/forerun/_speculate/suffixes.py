"""Finds the longest suffix of a growing text that occurred before."""

from collections.abc import Iterable


class SuffixIndex:
    """A suffix automaton: amortised constant work for each token, however long the text.

    A state stands for the substrings that end at the same places. `follow[state]` maps each token
    that has come after them to the state of the longer strings.
    """

    def __init__(self) -> None:
        self.size = 0
        self.follow: list[dict[int, int]] = [{}]
        self.end = [0]  # by state: the index just past one earlier occurrence
        self._longest = [0]
        self._link = [-1]  # the state of the longest suffix that also ends elsewhere
        self._whole = 0

    def match(self) -> tuple[int, int]:
        """The state and length of the longest repeated suffix. The length may be zero."""
        state = max(0, self._link[self._whole])
        return state, self._longest[state]

    def walk(self, state: int, length: int, tokens: Iterable[int]) -> tuple[int, int]:
        """Follows another text, from and to its longest suffix that occurs in this one."""
        follow = self.follow
        for token in tokens:
            while (target := follow[state].get(token)) is None and state:
                state = self._link[state]
                length = self._longest[state]
            if target == self._whole:  # nothing follows there, so a shorter match is of more use
                state, length = self.match()
            elif target:
                state, length = target, length + 1
        return state, length

    def append(self, token: int) -> None:
        follow, link, longest = self.follow, self._link, self._longest
        # What followed a string last time is a better guess than what followed it first.
        self.end[self.match()[0]] = self.size
        self.size += 1
        state, whole = self._whole, self._add({}, self.size, self.size, 0)
        self._whole = whole
        while state >= 0 and token not in follow[state]:
            follow[state][token] = whole
            state = link[state]
        if state < 0:
            return
        target = follow[state][token]
        if longest[target] == longest[state] + 1:
            link[whole] = target
            return
        # The shorter of the target's strings now end in one more place, so they split off.
        split = self._add(dict(follow[target]), longest[state] + 1, self.end[target], link[target])
        link[whole] = link[target] = split
        while state >= 0 and follow[state].get(token) == target:
            follow[state][token] = split
            state = link[state]

    def _add(self, follow: dict[int, int], longest: int, end: int, link: int) -> int:
        self.follow.append(follow)
        self._longest.append(longest)
        self.end.append(end)
        self._link.append(link)
        return len(self.end) - 1
