"""Follows a grammar token by token, by way of llguidance."""

import json
import re
import threading
from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from forerun._backends.protocol import Draft
from forerun._errors import ModelError, SettingError, setting_error
from forerun._system import possible_stack
from forerun._text.call_formats import CALL_FORMATS
from forerun._text.patterns import TAG
from forerun._text.schemas import PARSER_LIMITS
from forerun._text.thought_formats import THOUGHT_FORMATS
from forerun._text.vocabulary import Vocabulary

# A vocabulary may have each of these as a control token, a plain token or several tokens.
# Grammars always treat them as text.
_TAGS = set(re.findall(TAG, repr((CALL_FORMATS, THOUGHT_FORMATS))))
_LONGEST_REASON = 300
_DEAD_END = re.compile("^NoExtension.*")  # llguidance's word for it, which would puzzle a user

# llguidance compiles by recursion, and a long chain of rules or references would overflow an
# ordinary stack, ending the process. Each level of recursion takes under 10 KiB, and needs at
# least one of these characters in the grammar.
_JOINTS = "{[(:?*+"
_MOST_JOINTS = 30_000
_stack_size_lock = threading.Lock()


class GrammarSource(NamedTuple):
    """Where a grammar came from, for the errors that it causes."""

    name: str  # as a message calls it
    setting: str | None = None

    def error(self, problem: str) -> SettingError:
        return setting_error(self.setting, f"{self.name} {problem}")

    def fault(self, reason: str) -> SettingError:
        return self.error(f"does not compile ({reason}); mend or simplify it")

    def check_size(self, written: str) -> None:
        """For what a user wrote in a notation that has no limit of its own."""
        if _joints(written.replace("::=", ":")) > _MOST_JOINTS:
            raise self.error(
                f"is too large, with over {_MOST_JOINTS:,} keys, groups and repeats; simplify it"
            )


class _Tokens:
    """A vocabulary as llguidance reads it, with the same bytes that the answer is made of."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_tokens: list[int]) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = end_tokens[0]
        self.tokens = [vocabulary.token_bytes(token) for token in range(vocab_size)]
        added = vocabulary.tokenizer.get_added_tokens_decoder().items()
        control = {id for id, token in added if token.special and token.content not in _TAGS}
        self._control = {id for id in control if id < vocab_size} | set(end_tokens)
        self.special_token_ids = sorted(self._control)
        plain = [(data, id) for id, data in enumerate(self.tokens) if id not in self._control]
        self._shortest = {data: id for data, id in plain if len(data) <= 4}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces: as usual, or else character by character."""
        ids = self._vocabulary.encode_continuation(data.decode())
        if self._control.isdisjoint(ids) and self._bytes_of(ids) == data:
            return ids
        ids = []
        for character in map(str.encode, data.decode()):
            pieces = [character] if character in self._shortest else [bytes([b]) for b in character]
            ids += [self._shortest[piece] for piece in pieces if piece in self._shortest]
        return ids

    def _bytes_of(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[id] for id in ids if id < len(self.tokens))


class GrammarCompiler:
    """Each model keeps one, since reading the vocabulary is slow."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_tokens: Set[int]) -> None:
        self._ends = sorted(token for token in end_tokens if token < vocab_size)
        if not self._ends:
            raise ModelError(
                "the model has no end-of-text token, which constraints and tools need; "
                "set eos_token_id in its config.json"
            )
        tokens = TokenizerWrapper(_Tokens(vocabulary, vocab_size, self._ends))
        self._tokenizer = LLTokenizer(tokens, eos_token=self._ends)
        self._mask_bytes = 4 * -(-vocab_size // 32)
        # An agent sends the same tools with each turn.
        self._compile = lru_cache(4)(partial(_compile, self._tokenizer))

    def matchers(
        self, parts: list[dict[str, Any]], source: GrammarSource, count: int
    ) -> list["GrammarMatcher"]:
        """Compiles a grammar, and returns `count` matchers at its start."""
        levels = max(map(_levels, parts))  # they are compiled one after another
        grammar = json.dumps({"grammars": parts})

        def recompile() -> LLMatcher:
            self._compile.cache_clear()
            return _compile(self._tokenizer, grammar, levels)

        try:
            start = self._compile(grammar, levels)
        except RuntimeError:  # its thread could not start
            raise source.fault("there is too little memory for its size") from None
        if start.is_error():
            reason = _reason(start)
            raise source.fault("it needs over 65,000 rules" if "u16::MAX" in reason else reason)
        matchers = [
            GrammarMatcher(start, recompile, source, self._ends, self._mask_bytes)
            for _ in range(count)
        ]
        allowed = int.from_bytes(matchers[0].mask(), "little")  # raises if no text fits
        trial, token = start.deep_copy(), allowed.bit_length() - 1
        if trial.consume_token(token) and not trial.rollback(1):
            raise source.error(
                "has stop= or max_tokens= on a rule, which is not supported; "
                "use suffix= or a bounded pattern"
            )
        return matchers


def _compile(tokenizer: LLTokenizer, grammar: str, levels: int) -> LLMatcher:
    limits = LLParserLimits(**PARSER_LIMITS, verbose_errors=False)
    with ThreadPoolExecutor(1, "forerun-grammar") as thread:
        with _stack_size_lock:  # the stack size is a setting of the whole process
            usual = threading.stack_size(possible_stack((8 << 20) + levels * (16 << 10)))
            try:
                work = thread.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return work.result()


class GrammarMatcher:
    """One output's place in a grammar.

    Copies of llguidance's matcher share a lexer, which stays failed once a guess or another output
    has hit its limits. So before a failure counts, the text is tried on one from `recompile`.
    """

    def __init__(
        self,
        start: LLMatcher,
        recompile: Callable[[], LLMatcher],
        source: GrammarSource,
        ends: Sequence[int],
        mask_bytes: int,
    ) -> None:
        self._source, self._ends, self._mask_bytes = source, ends, mask_bytes
        self._matcher, self._recompile = start.deep_copy(), recompile
        self._tokens: list[int] = []
        self._mask: bytes | None = None
        self.can_look_ahead = True

    def mask(self) -> bytes:
        """The tokens that may come next, as one bit for each token."""
        if self._mask is None:
            self._mask = self._mask_of(self._matcher)
            if self._matcher.is_error():
                self._replay()
                self._mask = self._mask_of(self._matcher)
            if self._is_stuck():
                raise self._failure()
        return self._mask

    def advance(self, token: int) -> bool:
        """Returns whether the text is complete: nothing more could follow."""
        if token in self._ends:
            return True
        self._mask = None
        self._tokens.append(token)
        if not self._matcher.consume_token(token):
            self._replay()
        if self._is_stuck():
            raise self._failure()
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The tokens that have to come next."""
        return self._matcher.compute_ff_tokens()

    def masks_after(self, draft: Draft) -> dict[int, bytes]:
        """The mask after each guess, by its index, if it is allowed and does not end the text.

        Each branch gets a copy of the matcher, as one that was rolled back may give a stale mask.
        """
        children: dict[int, list[int]] = {}
        for index, parent in enumerate(draft.parents[: draft.guesses]):
            children.setdefault(parent, []).append(index)
        masks: dict[int, bytes] = {}
        waiting = [(-1, self.mask(), self._matcher)]
        while waiting:
            parent, mask, before = waiting.pop()
            for index in children.get(parent, ()):
                token = draft.tokens[index]
                if token in self._ends or not mask[token // 8] >> token % 8 & 1:
                    continue
                is_spare = parent >= 0 and index == children[parent][-1]
                matcher = before if is_spare else before.deep_copy()
                matcher.consume_token(token)
                after = self._mask_of(matcher)
                if matcher.is_error():  # one of llguidance's limits, which the text may never hit
                    self.can_look_ahead = False
                    return {}
                if not matcher.is_stopped():
                    masks[index] = after
                    waiting.append((index, after, matcher))
        return masks

    def _mask_of(self, matcher: LLMatcher) -> bytes:
        return matcher.compute_bitmask()[: self._mask_bytes]

    def _replay(self) -> None:
        self._matcher, self.can_look_ahead = self._recompile(), False
        for token in self._tokens:
            self._matcher.compute_bitmask()
            self._matcher.consume_token(token)

    def _is_stuck(self) -> bool:
        matcher = self._matcher
        return matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting())

    def _failure(self) -> SettingError:
        reason = _DEAD_END.sub("", _reason(self._matcher)) or "no text fits it"
        place = f" after {len(self._tokens)} tokens" if self._tokens else ""
        return self._source.error(f"cannot be met{place} ({reason}); mend or simplify it")


def _joints(text: str) -> int:
    return sum(map(text.count, _JOINTS))


def _levels(part: dict[str, Any]) -> int:
    """The most levels of recursion that compiling it could take."""
    text = part.get("lark_grammar") or json.dumps(part)
    # Only Forerun's own grammars have more joints than the limit, and they take a line a level.
    return min(_joints(text), max(_MOST_JOINTS, text.count("\n")))


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message on one line, without its excerpts of the grammar."""
    lines = matcher.get_error().replace("<non-verbose/>", "").splitlines()
    reason = " ".join(line for line in lines if line and not line[0].isspace())
    half = _LONGEST_REASON // 2
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} ... {reason[-half:]}"
