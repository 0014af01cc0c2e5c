"""The room that a prompt has, and the errors for one that needs more.

docs/api.md states each figure.
"""

from dataclasses import dataclass

from forerun._errors import ContextLengthError

_COUNTED_BEYOND = 2**15  # a prompt that is too long by this many tokens is still counted exactly
_COUNTED_CHARACTERS = 2**18  # unless it is longer than this: time and memory go by characters
_MESSAGES = 2**14
_VALUES = 2**15


@dataclass(frozen=True)
class Room:
    tokens: int
    limit: str  # such as "the context is 4096"
    remedy: str
    # For a caller that only counts: a text of this many characters may have this many tokens.
    counted: tuple[int, int] = (0, 0)

    def most_counted(self, text: str) -> int:
        """The text is not worth tokenizing if it surely has more tokens than this."""
        characters, tokens = self.counted
        beyond = _COUNTED_BEYOND if len(text) <= _COUNTED_CHARACTERS else 0
        return max(self.tokens + beyond, tokens if len(text) <= characters else 0)

    @property
    def messages(self) -> int:
        """A message takes a token for its text, and at least one to set it apart."""
        return max(_MESSAGES, self.tokens // 2)

    @property
    def values(self) -> int:
        """Of tools, calls and the like in a chat. Each that is written takes at least a token."""
        return max(_VALUES, self.tokens)

    def refusal(self, tokens: int) -> ContextLengthError:
        full = ", which leaves no room for an answer" if tokens == self.tokens else ""
        return self._error(f"the prompt has {tokens} tokens and {self.limit}{full}", tokens)

    def early_refusal(self, more_than: int) -> ContextLengthError:
        problem = f"the prompt has more than {more_than} tokens and {self.limit}"
        return self._error(problem, more_than + 1)

    def chat_refusal(self, most: int, what: str) -> ContextLengthError:
        return self._error(
            f"the chat has more than {most} {what} and {self.limit}", self.tokens + 1
        )

    def picture_refusal(self, pictures: int, tokens: int) -> ContextLengthError:
        what = "picture takes" if pictures == 1 else f"{pictures} pictures take"
        return ContextLengthError(
            f"the chat's {what} {tokens} tokens and {self.limit}; {'send fewer, ' * (pictures > 1)}"
            f"lower image_max_tokens (--image-max-tokens), or {self.remedy}",
            tokens,
            self.tokens,
        )

    def _error(self, problem: str, tokens: int) -> ContextLengthError:
        return ContextLengthError(f"{problem}; shorten it, or {self.remedy}", tokens, self.tokens)
