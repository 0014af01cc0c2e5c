"""Random GBNF grammars with their languages, and texts drawn from Forerun and from llama.cpp."""

import copy
import ctypes
import itertools
import json
import re

import numpy as np

from forerun._text.gbnf import lark_of
from forerun._text.grammar_matcher import GrammarCompiler, GrammarSource

LETTERS = "abéè"  # the last two begin with the same byte


def random_rules(random, left_recursion):
    """Rules by name, as trees. Few letters make parts overlap, which is what traps a lexer."""
    names = ["root", "x", "y", "z"][: random.randint(1, 4)]

    def string(shortest):
        return "string", "".join(
            random.choices(LETTERS, [3, 3, 1, 1], k=random.randint(shortest, 3))
        )

    def leaf():
        kind = random.choice(["class", "class", "class", "negated"])
        return kind, "".join(random.sample(LETTERS, random.randint(1, 3)))

    def part(depth, later):
        kinds = ["string", "class", "rule", *["sequence", "choice", "repeat"] * depth]
        kind = random.choice(kinds)
        if kind == "class":
            return leaf()
        if kind == "rule" and (left_recursion or (later and random.random() < 0.5)):
            return kind, random.choice(names if left_recursion else later)
        if kind == "rule":
            return "sequence", string(1), (kind, random.choice(names)), part(0, later)
        if kind == "repeat":
            bounds = random.choice([(0, 1), (0, 1), (0, None), (1, None), (2, 2), (1, 3)])
            # llama.cpp takes a loop over what may be empty for left recursion.
            lead = string(0 if left_recursion or bounds[1] else 1)
            inner = ("sequence", lead, part(depth - 1, later))
            if random.random() < 0.5:
                inner = "choice", inner, ("repeat", leaf(), int(not left_recursion), None), leaf()
            return kind, inner, *bounds
        if kind == "string":
            return string(0)
        return kind, *(part(depth - 1, later) for _ in range(random.randint(2, 3)))

    # The string gives each rule a way to end.
    return {name: ("choice", part(2, names[i + 1 :]), string(0)) for i, name in enumerate(names)}


def gbnf_of(rules):
    def written(kind, *rest):
        if kind == "repeat":
            return f"{written(*rest[0])}{{{rest[1]},{rest[2] or ''}}}"
        if kind in ("sequence", "choice"):
            return f"({(' | ' if kind == 'choice' else ' ').join(written(*p) for p in rest)})"
        return {"string": '"{}"', "class": "[{}]", "negated": "[^{}]", "rule": "{}"}[kind].format(
            *rest
        )

    return "\n".join(f"{name} ::= {written(*body)}" for name, body in rules.items())


def language_of(rules, longest):
    """All the texts of LETTERS up to this length, straight from the definition of a grammar."""

    def joined(heads, tails):
        return {a + b for a in heads for b in tails if len(a) + len(b) <= longest}

    def texts(kind, *rest):
        if kind == "repeat":
            once, found, power = texts(*rest[0]), set(), {""}
            for count in range((rest[2] or longest) + 1):
                found |= power if count >= rest[1] else set()
                power = joined(power, once)
            return found
        if kind == "sequence":
            return list(itertools.accumulate((texts(*part) for part in rest), joined))[-1]
        if kind == "choice":
            return set().union(*(texts(*part) for part in rest))
        if kind == "negated":
            return set(LETTERS) - set(rest[0])
        return known[rest[0]] if kind == "rule" else set(rest[0] if kind == "class" else rest)

    known = {name: set() for name in rules}
    while known != (grown := {name: texts(*body) for name, body in rules.items()}):
        known = grown
    return known["root"]


class Side:
    """One implementation of GBNF. `start` returns an object with `allowed` and `advance`."""

    def __init__(self, vocabulary):
        self.vocabulary, self.size = vocabulary, vocabulary.tokenizer.get_vocab_size()
        self.end = max(vocabulary.end_tokens)
        pieces = [vocabulary.token_bytes(token) for token in range(self.size)]
        # In a large vocabulary, an even draw would hardly ever close a string or a bracket.
        self._weights = np.array([3000.0 if len(p) == 1 and p.isascii() else 1.0 for p in pieces])
        self._weights[[p in (b'"', b"\n", b")", b"]", b"}", b";") for p in pieces]] *= 8
        # llama.cpp lets a control token stand for the text of its name, and Forerun does not.
        self._plain = np.ones(self.size, bool)
        self._plain[list(vocabulary.tokenizer.get_added_tokens_decoder())] = False
        self._ids = {piece: token for token, piece in enumerate(pieces) if self._plain[token]}

    def draw(self, grammar, random, most=100):
        """Bytes that the grammar allows, and whether the end token came within `most` tokens."""
        place, data = self.start(grammar), b""
        # By chance alone no text would reach the grammar's keywords, so runs of them are tried.
        strings, wanted = re.findall(r'"([^"\\\n]+)"', grammar), b""
        for step in range(most):
            if strings and not wanted and random.random() < 0.5:
                at = random.randrange(len(strings))
                wanted = "".join(strings[at : at + random.randint(1, 2)]).encode()
            may_end = step >= random.randint(0, 30)
            if not (may_end and place.allows(self.end)) and (head := self._head(place, wanted)):
                token, wanted = self._ids[head], wanted[len(head) :]
            else:
                token, wanted = self._pick(place, random, may_end), b""
            if token in self.vocabulary.end_tokens:
                return data, True
            data += self.vocabulary.token_bytes(token)
            place.advance(token)
        return data.decode(errors="ignore").encode(), False  # less any unfinished character

    def _pick(self, place, random, may_end):
        allowed = np.flatnonzero(place.allowed() & self._plain)
        if (may_end or not len(allowed)) and place.allows(self.end):
            return self.end
        totals = self._weights[allowed].cumsum()
        return int(allowed[totals.searchsorted(random.random() * totals[-1])])

    def writes(self, grammar, data, is_whole):
        """Whether the masks let these bytes be written, and then, if whole, the end token."""
        place = self.start(grammar)
        return self._write(place, data) and (not is_whole or place.allows(self.end))

    def _head(self, place, data):
        """The longest token allowed: llguidance allows forced text in only one tokenization."""
        heads = (data[:length] for length in range(min(len(data), 32), 0, -1))
        return next((h for h in heads if h in self._ids and place.allows(self._ids[h])), None)

    def _write(self, place, data):
        while data:
            if (head := self._head(place, data)) is None:
                return False
            place.advance(self._ids[head])
            data = data[len(head) :]
        return True


class Forerun(Side):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self._compiler = GrammarCompiler(vocabulary, self.size, vocabulary.end_tokens)

    def start(self, grammar):
        parts = [{"lark_grammar": lark_of(grammar, self.vocabulary)}]
        [matcher] = self._compiler.matchers(parts, GrammarSource("grammar"), 1)
        return _ForerunPlace(matcher, self.size)

    def language(self, grammar, letters, longest):
        """The texts of these letters up to this length that the masks let be written and ended."""
        found, waiting = set(), [("", self.start(grammar))]
        while waiting:
            text, place = waiting.pop()
            if place.allows(self.end):
                found.add(text)
            for letter in letters if len(text) < longest else "":
                if self._write(onward := place.copy(), letter.encode()):
                    waiting.append((text + letter, onward))
        return found


class _ForerunPlace:
    def __init__(self, matcher, size):
        self.matcher, self.advance, self._size = matcher, matcher.advance, size

    def copy(self):
        matcher = copy.copy(self.matcher)
        matcher._matcher = matcher._matcher.deep_copy()
        return _ForerunPlace(matcher, self._size)

    def allowed(self):
        bits = np.unpackbits(np.frombuffer(self.matcher.mask(), np.uint8), bitorder="little")
        return bits[: self._size].astype(bool)

    def allows(self, token):
        return bool(self.matcher.mask()[token // 8] >> token % 8 & 1)


class LlamaCpp(Side):
    def __init__(self, vocabulary, path):
        import llama_cpp

        super().__init__(vocabulary)
        self._model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        self._vocab = llama_cpp.llama_model_get_vocab(self._model.model)

    def start(self, grammar):
        return _LlamaCppPlace(self._vocab, grammar, self.size)


class _LlamaCppPlace:
    def __init__(self, vocab, grammar, size):
        import llama_cpp

        self._api, self._size = llama_cpp, size
        self._sampler = llama_cpp.llama_sampler_init_grammar(vocab, grammar.encode(), b"root")
        assert self._sampler, f"llama.cpp refuses {json.dumps(grammar)}"

    def __del__(self):
        if self._sampler:
            self._api.llama_sampler_free(self._sampler)

    def allowed(self):
        return self._among(np.arange(self._size))

    def allows(self, token):
        return self._among([token])[0]

    def advance(self, token):
        self._api.llama_sampler_accept(self._sampler, token)

    def _among(self, tokens):
        data = np.zeros(len(tokens), [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        data["id"] = tokens
        pointer = data.ctypes.data_as(self._api.llama_token_data_p)
        candidates = self._api.llama_token_data_array(pointer, len(tokens), -1, False)
        self._api.llama_sampler_apply(self._sampler, ctypes.byref(candidates))
        return data["logit"] == 0
