"""What a chat template writes last in an assistant's turn, read from its source.

Rendering would be exact, but a raw prompt should not wait for Jinja. So this follows the source
for one message in the middle of a chat, and takes every branch whose condition it cannot decide.
"""

import re
from collections.abc import Iterator, Mapping

# Each text that may have been written last; "" is one that the source does not have.
Endings = frozenset[str]
_NOTHING, _UNKNOWN = Endings(), Endings({""})

# What is never closed runs to the end of the source, so that no match is tried twice.
_STRING = r"""'(?:\\.|[^'])*'?|"(?:\\.|[^"])*"?"""
_PIECE = rf"""(?s)\{{#.*?(?:#\}}|\Z)|\{{([{{%])((?:{_STRING}|[^'"}}%]+|[}}%](?!\}}))*)(?:.\}})?"""
_ROLE_TEST = r"role'?\]?\)? ?(==|!=|not in|in) ?('\w+'|[\[(][^\])]*[\])])"
_CHAT = r"message|msg|conversation|history|turn"
_CALLS = r"tool_calls|function_call"
_LONGEST_CODE = 1000  # of a tag without its strings; more than any real one
_DEEPEST = 8  # parentheses


def turn_endings(source: str, named: Mapping[str, str]) -> Iterator[tuple[str, bool]]:
    """Each text that ends a turn, and whether that turn calls a tool. `named` has eos_token."""
    tags = list(_tags(source))
    constants = dict(named)
    for keyword, code, strings in tags:  # a macro may use one that is set further down
        if keyword == "set":
            for name, number in re.findall(r"\b(\w+) ?= ?\$(\d+)", code):
                constants |= {name: text} if (text := _literal(strings, number)) else {}
    for calling in (False, True) if re.search(_CALLS, source) else (False,):
        walk = _Walk(constants, calling)
        for tag in tags:
            walk.take(*tag)
        if not calling and not walk.found:
            return  # with no end to an answer, what follows a call only closes the call
        yield from ((text, calling) for text in walk.found)


def _tags(source: str) -> Iterator[tuple[str, str, list[str]]]:
    """A keyword ("" for output), its code, and the strings that $0, $1 and so on stand for."""
    at = 0
    for piece in re.finditer(_PIECE, source):
        if text := source[at : piece.start()].strip():
            yield "", "$0", [text]
        at = piece.end()
        if piece[1]:
            parts = re.split(f"(?s)({_STRING})", piece[2].strip("-+"))
            strings = [part[1:-1] for part in parts[1::2]]
            parts[1::2] = [f"'{s}'" if s.isidentifier() else f"${n}" for n, s in enumerate(strings)]
            code = " ".join("".join(parts).split())[:_LONGEST_CODE]
            keyword = re.split(r"\W", code, maxsplit=1)[0] if piece[1] == "%" else ""
            yield keyword, code[len(keyword) :].strip(), strings


class _Block:
    def __init__(self, keyword: str, code: str, before: Endings, decided: bool) -> None:
        self.keyword, self.code, self.before = keyword, code, before
        self.decided = decided  # no later branch is taken
        self.skipped = False  # this branch is not taken
        self.endings = _NOTHING  # of the earlier branches


class _Walk:
    def __init__(self, constants: Mapping[str, str], calling: bool) -> None:
        self.found: set[str] = set()
        self._calling, self._last = calling, _NOTHING
        self._values = {name: Endings({text}) for name, text in constants.items()}
        self._blocks = [_Block("", "", _NOTHING, False)]

    def take(self, keyword: str, code: str, strings: list[str]) -> None:
        block = self._blocks[-1]
        if keyword in ("if", "for", "macro") or (keyword == "set" and "=" not in code):
            self._blocks.append(_Block(keyword, code, self._last, block.skipped))
            self._last = _NOTHING
            self._branch(code if keyword == "if" else code.partition(" if ")[2] or "true")
        elif keyword in ("elif", "else") and block.keyword:
            self._branch(code or "true")
        elif keyword == f"end{block.keyword}" and block.keyword:
            self._close(self._blocks.pop())
        elif block.skipped:
            pass
        elif keyword == "set":
            target, _, value = code.partition("=")
            self._values[_name(target)] = endings = self._endings(value, strings)
            if value.split()[:1] == target.split():  # some templates collect all they write
                self._last = endings
        elif not keyword:
            self._last = self._endings(code, strings) or self._last

    def _branch(self, condition: str) -> None:
        block = self._blocks[-1]
        truth = False if block.decided else self._truth(condition)
        block.endings, self._last = block.endings | self._last, _NOTHING
        block.skipped, block.decided = truth is False, block.decided or bool(truth)

    def _close(self, block: _Block) -> None:
        endings = block.endings | self._last
        if block.keyword in ("macro", "set"):
            self._values[_name(block.code.partition("(")[0])], endings = endings, _NOTHING
        elif block.keyword == "for" and endings:
            outermost = all(outer.keyword in ("", "if") for outer in self._blocks)
            if outermost and re.search(_CHAT, block.code):
                self.found |= endings - _UNKNOWN
            endings = _UNKNOWN  # what ends one of several calls or parts does not end the turn
        self._last = endings or block.before

    def _endings(self, code: str, strings: list[str]) -> Endings:
        """Of an expression, which is taken to join its terms in order."""
        code = re.sub(r"(?<=\w)\([^()]*\)|\| ?\w+(?:\([^()]*\))?", "", code)  # arguments, filters
        for _ in range(_DEEPEST):
            code = re.sub(r"\(([^()]*)\)", lambda group: self._chosen(group[1]), code)
        for term in reversed(re.findall(r"\$\d+|[\w.]+", self._chosen(code))):
            if term[0] != "$":
                if endings := self._values.get(_name(term), _UNKNOWN):
                    return endings
            elif text := _literal(strings, term[1:]):
                return Endings({text})
        return _NOTHING

    def _chosen(self, code: str) -> str:
        """One side of `a if condition else b`."""
        first, _, rest = code.partition(" if ")
        condition, _, second = rest.partition(" else ")
        return second if rest and self._truth(condition) is False else first

    def _truth(self, code: str) -> bool | None:
        """None if it depends on more than the message's role, calls and place."""

        def role_test(test: re.Match[str]) -> str:
            return " is_" + str(("'assistant'" in test[2]) == (test[1] in ("==", "in")))

        def inner(group: re.Match[str]) -> str:
            return f" is_{self._flat_truth(group[1])} "

        code = re.sub(_ROLE_TEST, role_test, code)
        for _ in range(min(code.count("("), _DEEPEST)):
            code = re.sub(r"\(([^()]*)\)", inner, code)
        return self._flat_truth(code)

    def _flat_truth(self, code: str) -> bool | None:
        terms = [{*map(self._fact, term.split(" and "))} for term in code.split(" or ")]
        if {True} in terms:
            return True
        return False if all(False in term for term in terms) else None

    def _fact(self, code: str) -> bool | None:
        if "is_True" in code or code == "true":
            truth = True
        elif "is_False" in code or "loop.last" in code:
            truth = False
        elif re.search(_CALLS, code):
            truth = self._calling != bool(re.search(r"[Nn]one$|undefined|== ?0", code.strip()))
        else:
            return None
        return truth != (code.split().count("not") % 2 == 1)


def _literal(strings: list[str], number: str) -> str:
    """The string that $number stands for, without the white space around it."""
    text = strings[int(number)] if int(number) < len(strings) else ""
    return re.sub(r"\\[nrt]", " ", text).strip()


def _name(code: str) -> str:
    """A variable's name, without its namespace."""
    return code.strip().rpartition(".")[2]
