"""Random GBNF grammars with their languages, and texts drawn from Forerun and from llama.cpp."""

import ctypes
import itertools
import json

import numpy as np

from forerun._text.gbnf import lark_of
from forerun._text.grammar_matcher import GrammarCompiler
from forerun._text.grammars import GrammarSource

LETTERS = "abéè"  # the last two begin with the same byte


def random_rules(random, left_recursion):
    """Rules by name, as trees. Few letters make parts overlap, which is what traps a lexer."""
    names = ["root", "x", "y", "z"][: random.randint(1, 4)]

    def string(shortest):
        return "string", "".join(random.choices(LETTERS, [3, 3, 1, 1], k=random.randint(shortest, 3)))

    def leaf():
        return "class", "".join(random.sample(LETTERS, random.randint(1, 3)))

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
        return {"string": '"{}"', "class": "[{}]", "rule": "{}"}[kind].format(*rest)

    return "\n".join(f"{name} ::= {written(*body)}" for name, body in rules.items())


def language_of(rules, longest):
    """All the texts up to this length, straight from the definition of a grammar."""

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
        self._weights[self.end] = 20_000

    def draw(self, grammar, random, most=60, among=True):
        """Tokens that the grammar allows. The last is the end token, unless `most` came first."""
        place, tokens = self.start(grammar), []
        while len(tokens) < most and self.end not in tokens:
            allowed = np.flatnonzero(place.allowed() & among)
            totals = self._weights[allowed].cumsum()
            tokens.append(int(allowed[totals.searchsorted(random.random() * totals[-1])]))
            place.advance(tokens[-1])
        return tokens

    def allows(self, grammar, tokens):
        place = self.start(grammar)
        for token in tokens:
            if not place.allows(token):
                return False
            place.advance(token)
        return True

    def text(self, tokens):
        return b"".join(self.vocabulary.token_bytes(token) for token in tokens if token != self.end)


class Forerun(Side):
    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self._compiler = GrammarCompiler(vocabulary, self.size, vocabulary.end_tokens)

    def start(self, grammar):
        return self.starts(grammar, 1)[0]

    def starts(self, grammar, count):
        parts = [
            {"lark_grammar": "start: @answer"},
            {"name": "answer", "lark_grammar": lark_of(grammar, self.vocabulary)},
        ]
        matchers = self._compiler.matchers(parts, GrammarSource("grammar"), count)
        return [_ForerunPlace(matcher, self.size) for matcher in matchers]


class _ForerunPlace:
    def __init__(self, matcher, size):
        self.matcher, self.advance, self._size = matcher, matcher.advance, size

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
