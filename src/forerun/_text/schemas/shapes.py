"""Works out what values a schema allows, whatever notation they are to be written in."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import combinations
from typing import Any

from forerun._errors import SettingError
from forerun._text.schemas import numbers
from forerun._text.schemas.formats import FORMATS, WIDE_FORMATS
from forerun._text.schemas.keywords import TYPES, Choice, Keywords, Schema, is_number, shown
from forerun._text.schemas.languages import (
    ANY_CHARACTER,
    ANY_TEXT,
    NO_TEXT,
    Language,
    Not,
    Repeat,
    both,
    either,
    matches,
    words,
)
from forerun._text.schemas.numbers import Bound
from forerun._text.schemas.regexes import searched, whole
from forerun._text.schemas.trials import Verdict, try_multiples

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_SIZES = tuple(end + what for what in ("Length", "Items", "Properties") for end in ("min", "max"))
# What a contradictory schema gives up, step by step, if it is not strict.
_CONCESSIONS = (("enum",), (*_BOUNDS, *_SIZES, "multipleOf"), ("pattern", "format"))
_MOST_KINDS_OF_NAME = 64


@dataclass(eq=False)
class Node:
    """The values that fit all of some schemas."""

    schemas: tuple[Schema, ...]
    shapes: "list[Shape] | None" = None
    is_possible: bool | None = None

    @property
    def is_forbidden(self) -> bool:
        return any("false" in schema for schema in self.schemas)


@dataclass
class Constants:
    values: list[Any]  # none is an array or an object


@dataclass
class Strings:
    language: Language


@dataclass
class Numbers:
    language: Language
    multiples: Schema | None = None  # a narrower schema, for llguidance's own compiler


@dataclass
class Array:
    first: list[Node]
    rest: Node
    least: int
    most: int | None
    unique: bool
    has_items: bool = False  # whether a schema describes them


@dataclass
class Object:
    properties: dict[str, Node] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    others: list[tuple[Language, Node]] = field(default_factory=list)  # by their names
    least: int = 0
    most: int | None = None
    has_order: bool = True


Shape = Constants | Strings | Numbers | Array | Object


def _all(choice: Choice, key: str) -> list[Any]:
    return [schema[key] for schema in choice if key in schema]


def _sizes(choice: Choice, what: str) -> tuple[int, int | None]:
    return max(_all(choice, f"min{what}"), default=0), min(_all(choice, f"max{what}"), default=None)


def _type_of(value: Any) -> str:
    if is_number(value):
        return "integer" if value == int(value) else "number"
    return {bool: "boolean", str: "string", type(None): "null"}.get(type(value), "")


class Shapes:
    """`try_strings` says whether strings can be written and matched; `writable` only the first."""

    def __init__(
        self,
        keywords: Keywords,
        try_strings: Callable[[Language], Verdict],
        writable: Callable[[str], bool],
    ) -> None:
        self.keywords, self._try_strings, self._writable = keywords, try_strings, writable
        self._nodes: dict[frozenset[int], Node] = {}

    def node(self, schemas: Iterable[Any]) -> Node:
        found: dict[int, Schema] = {}
        for schema in map(self.keywords.checked, schemas):
            if schema.keys() == {"$ref"}:  # so that the uses of a definition share its rules
                schema = self.keywords.checked(schema["$ref"])
            if schema:
                found[id(schema)] = schema
        return self._nodes.setdefault(frozenset(found), Node(tuple(found.values())))

    def of(self, node: Node) -> list[Shape]:
        if node.shapes is None:
            node.shapes = []  # what a schema for names finds, if it refers to itself
            choices = self.keywords.choices(node.schemas)
            if not self.keywords.afford(len(choices)):
                choices = [()]
            node.shapes = self._of_choices(choices)
            if not self.keywords.strict and not node.shapes and not node.is_forbidden:
                node.is_possible = False  # so another branch of a union is still preferred
                for keys in _CONCESSIONS:
                    choices = [tuple(self.keywords.without(s, *keys) for s in c) for c in choices]
                    node.shapes = node.shapes or self._of_choices(choices)
                node.shapes = node.shapes or self._of_choices([()])
        return node.shapes

    def is_possible(self, node: Node) -> bool:
        """Whether any value fits. Schemas may refer to each other, so this spreads from leaves."""
        users: dict[Node, list[Node]] = {node: []}
        waiting = [node]
        for user in waiting:
            shapes = self.of(user)
            for shape in shapes if user.is_possible is None else ():
                for needed in _needs(shape):
                    if needed not in users:
                        waiting.append(needed)
                    users.setdefault(needed, []).append(user)
        while waiting:
            found: list[Node] = []  # in rounds, or a wide object would be tried for each member
            for user in reversed(dict.fromkeys(waiting)):
                options = self.of(user) if user.is_possible is None else ()
                if any(all(needed.is_possible for needed in _needs(shape)) for shape in options):
                    user.is_possible = True
                    found += users[user]
            waiting = found
        for user in users:
            user.is_possible = bool(user.is_possible)
        return bool(node.is_possible)

    def possible(self, node: Node) -> list[Shape]:
        """The shapes that can be completed, or else, if the schema is not strict, the nearest."""
        if not self.is_possible(node):
            return [] if self.keywords.strict else self.of(node)
        return [shape for shape in self.of(node) if all(map(self.is_possible, _needs(shape)))]

    def contradiction(self, node: Node) -> str:
        """Names the keywords that leave an impossible node no value."""
        seen = set()
        while node not in seen and (shapes := self.of(node)):
            seen.add(node)
            node = next(needed for needed in _needs(shapes[0]) if not self.is_possible(needed))
        if node in seen:
            return "a value that must hold itself"
        keys = dict.fromkeys(key for schema in node.schemas for key in schema)
        return "a value that is required and forbidden" if "false" in keys else ", ".join(keys)

    def check_exclusive(self) -> None:
        """A oneOf is an anyOf, so long as no value fits two of its branches."""
        for schema in self.keywords.exclusive:
            around = self.keywords.without(schema, "oneOf")
            nodes = [self.node([around, branch]) for branch in schema["oneOf"]]
            for a, b in combinations(nodes, 2):
                if not self._are_plainly_apart(a, b) and self.is_possible(
                    self.node(a.schemas + b.schemas)
                ):
                    raise SettingError(
                        "oneOf cannot be enforced: a value could fit two of its branches; use anyOf"
                    )

    def _are_plainly_apart(self, a: Node, b: Node, deep: bool = True) -> bool:
        """Spares the size limit the pairs of a long list of constants, or of tagged objects."""

        def apart(x: Shape, y: Shape) -> bool:
            if isinstance(x, Constants) and isinstance(y, Constants):
                return set(x.values).isdisjoint(y.values)
            if deep and isinstance(x, Object) and isinstance(y, Object):
                names = (x.required | y.required) & x.properties.keys() & y.properties.keys()
                pairs = ((x.properties[name], y.properties[name]) for name in names)
                return any(self._are_plainly_apart(*pair, deep=False) for pair in pairs)
            return isinstance(x, Object) != isinstance(y, Object)

        return all(apart(x, y) for x in self.of(a) for y in self.of(b))

    def _of_choices(self, choices: list[Choice]) -> list[Shape]:
        return [shape for choice in choices for shape in self._of_choice(choice)]

    def _of_choice(self, choice: Choice) -> list[Shape]:
        types = set(TYPES)
        for names in _all(choice, "type"):
            types &= {*names, "integer"} if "number" in names else {*names}
        enums = _all(choice, "enum")
        if enums and self.keywords.afford(0, enums[0]):
            return self._constants(choice, types, enums)
        values = [value for value in (None, True, False) if _type_of(value) in types]
        shapes: list[Shape | None] = [
            Constants(values) if values else None,
            self._numbers(choice, "number" not in types) if "integer" in types else None,
            self._strings(choice) if "string" in types else None,
            self._array(choice) if "array" in types else None,
            self._object(choice) if "object" in types else None,
        ]
        return [shape for shape in shapes if shape]

    def _constants(self, choice: Choice, types: set[str], enums: list[list[Any]]) -> list[Shape]:
        others = [{(_type_of(value), value) for value in enum} for enum in enums[1:]]
        texts = both(*(language for _, language in self._string_rules(choice)))
        low, high = _bounds(choice)
        steps = [Fraction(repr(step)) for step in _all(choice, "multipleOf")]
        kept = {}
        for value in enums[0]:
            kind = _type_of(value)
            fits = kind in types and all((kind, value) in other for other in others)
            if fits and kind == "string":
                fits = self._writable(value) and matches(texts, value)
            elif fits and is_number(value):
                exact = numbers.decimal(value)
                fits = (
                    (not low or (exact, low.included) > (low.value, False))
                    and (not high or (exact, False) < (high.value, high.included))
                    and all(Fraction(exact) % step == 0 for step in steps)
                )
                if "number" not in types:
                    value = int(value)
                elif _all(choice, "type") and abs(value) < 2**53:
                    value = float(value)  # a number may be written 2.0
            if fits:
                kept[kind, value] = value
        return [Constants(list(kept.values()))] if kept else []

    def _numbers(self, choice: Choice, integer: bool) -> Numbers | None:
        low, high = _bounds(choice)
        language = numbers.between(low, high, integer)
        steps = [abs(Fraction(repr(step))) for step in _all(choice, "multipleOf")]
        if language is NO_TEXT or not steps:
            return None if language is NO_TEXT else Numbers(language)
        step = Fraction(
            math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
        )
        if integer or step.denominator == 1:
            step = Fraction(step.numerator)
        if ending := numbers.multiples(step):  # llguidance would take 1.50 for 0.25, but not 1.5
            verdict = self._try_strings(both(language, ending))
            if verdict != "costly":
                return Numbers(both(language, ending)) if verdict == "fine" else None
        schema: Schema = {"type": "integer" if integer else "number"}
        schema["multipleOf"] = float(step) if step.denominator > 1 else step.numerator
        for bound, keys in ((low, _BOUNDS[:2]), (high, _BOUNDS[2:])):
            if bound:  # llguidance holds them as floats, which count exactly up to here
                value = max(-(2.0**53), min(float(bound.value), 2.0**53))
                schema[keys[not bound.included]] = value
        verdict = try_multiples(schema)
        if verdict == "costly":
            self.keywords.give_up(f"multipleOf {schema['multipleOf']}", "it has too many digits")
            return Numbers(language)
        return Numbers(language, schema) if verdict == "fine" else None

    def _string_rules(self, choice: Choice) -> list[tuple[str, Language]]:
        rules = [(f"pattern {shown(p)}", searched(p)) for p in _all(choice, "pattern")]
        for name in _all(choice, "format"):
            # Beside a time, a pattern says which of its forms is meant.
            is_wide = not self.keywords.strict or (_all(choice, "pattern") and "time" in name)
            if pattern := (WIDE_FORMATS if is_wide else FORMATS).get(name):
                rules.append((f"format {name}", whole(pattern)))
        least, most = _sizes(choice, "Length")
        if most is not None and least > most:
            rules.append(("minLength", NO_TEXT))
        elif least or most is not None:
            rules.append(("minLength or maxLength", Repeat(ANY_CHARACTER, least, most)))
        return rules

    def _strings(self, choice: Choice) -> Strings | None:
        rules = self._string_rules(choice)
        while rules:
            language = both(*(language for _, language in rules))
            verdict = self._try_strings(language)
            if verdict != "costly":
                return Strings(language) if verdict == "fine" else None
            self.keywords.give_up(" with ".join(name for name, _ in rules), "it is too complex")
            alone = [self._try_strings(language) for _, language in rules]
            del rules[alone.index("costly") if "costly" in alone else -1]
        return Strings(ANY_TEXT)

    def _array(self, choice: Choice) -> Array | None:
        least, most = _sizes(choice, "Items")
        if most is not None and least > most:
            return None
        count = max(map(len, _all(choice, "prefixItems")), default=0)
        if not self.keywords.afford(count):
            return Array([], self.node([]), least, most, False)

        def item(schema: Schema, index: int) -> Any:
            first = schema.get("prefixItems", ())
            return first[index] if index < len(first) else schema.get("items", True)

        *first, rest = (self.node(item(s, index) for s in choice) for index in range(count + 1))
        unique, has_items = any(_all(choice, "uniqueItems")), bool(_all(choice, "items"))
        return Array(first[:most], rest, least, most, unique, has_items)

    def _object(self, choice: Choice) -> Object | None:
        required = [name for names in _all(choice, "required") for name in names]
        listed = [name for names in _all(choice, "properties") for name in names]
        allowed, named = self._names(choice)
        names = list(dict.fromkeys(listed + required + (named or [])))
        if not self.keywords.afford(0, names):
            return Object(others=[(ANY_TEXT, self.node([]))])
        patterns = list(dict.fromkeys(p for ps in _all(choice, "patternProperties") for p in ps))

        def value(name: str | None, matched: list[str]) -> Node:
            schemas = []
            for schema in choice:
                by_name, by_pattern = (
                    schema.get(k, {}) for k in ("properties", "patternProperties")
                )
                own = [by_name[name]] if name in by_name else []
                own += [by_pattern[pattern] for pattern in matched if pattern in by_pattern]
                schemas += own or [schema.get("additionalProperties", True)]
            return self.node(schemas)

        shape = Object({}, frozenset(required), [], *_sizes(choice, "Properties"))
        shape.has_order = bool(listed) or not named
        for name in names:
            fits = self._writable(name) and matches(allowed, name)
            matched = [pattern for pattern in patterns if matches(searched(pattern), name)]
            shape.properties[name] = value(name, matched) if fits else self.node([False])
        if named is None and (patterns or not value(None, []).is_forbidden):
            unlisted = both(allowed, Not(words(*names))) if names else allowed
            kinds = self._kinds_of_name(unlisted, patterns, allowed is ANY_TEXT)
            if kinds is None:
                self.keywords.give_up("patternProperties or propertyNames", "they are too complex")
                shape.others = [(Not(words(*names)), self.node([]))]
            else:
                shape.others = [(language, value(None, matched)) for language, matched in kinds]
        shape.others = [other for other in shape.others if not other[1].is_forbidden]
        if shape.most is not None and max(shape.least, len(shape.required)) > shape.most:
            return None
        room = sum(not node.is_forbidden for node in shape.properties.values())
        return shape if shape.others or shape.least <= room else None

    def _names(self, choice: Choice) -> tuple[Language, list[str] | None]:
        """What `propertyNames` allows, and the names themselves if it lists them."""
        if not (schemas := _all(choice, "propertyNames")):
            return ANY_TEXT, None
        shapes = self.of(self.node(schemas))
        values = [v for shape in shapes if isinstance(shape, Constants) for v in shape.values]
        named = [value for value in values if isinstance(value, str)]
        languages = [shape.language for shape in shapes if isinstance(shape, Strings)]
        if not named and not languages:  # pydantic describes the key before it becomes a string
            named = [str(value) for value in values if is_number(value)]
            languages = [shape.language for shape in shapes if isinstance(shape, Numbers)]
        return either(*languages, words(*named) if named else NO_TEXT), None if languages else named

    def _kinds_of_name(
        self, names: Language, patterns: list[str], is_plain: bool
    ) -> list[tuple[Language, list[str]]] | None:
        """Divides names by the patterns that they match."""
        kinds: list[tuple[Language, list[str]]] = [(names, [])]
        for pattern in [None, *patterns][is_plain:]:
            if pattern is not None:
                inside = searched(pattern)
                kinds = [
                    kind
                    for old, matched in kinds
                    for kind in (
                        (both(old, inside), [*matched, pattern]),
                        (both(old, Not(inside)), matched),
                    )
                ]
            verdicts = [self._try_strings(language) for language, _ in kinds]
            kinds = [kind for kind, v in zip(kinds, verdicts, strict=True) if v == "fine"]
            if "costly" in verdicts or len(kinds) > _MOST_KINDS_OF_NAME:
                return None
        return kinds


def _bounds(choice: Choice) -> tuple[Bound | None, Bound | None]:
    lows, highs = (
        [Bound(numbers.decimal(v), key == keys[0]) for key in keys for v in _all(choice, key)]
        for keys in (_BOUNDS[:2], _BOUNDS[2:])
    )
    low = max(lows, key=lambda bound: (bound.value, not bound.included), default=None)
    return low, min(highs, default=None)


def _needs(shape: Shape) -> list[Node]:
    """The values that a shape cannot do without."""
    if isinstance(shape, Array):
        return [*shape.first, shape.rest][: shape.least]
    if isinstance(shape, Object):
        return [node for name, node in shape.properties.items() if name in shape.required]
    return []
