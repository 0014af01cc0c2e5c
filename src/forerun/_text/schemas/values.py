"""Writes the rules for the values of a schema, in a notation's literals."""

import json
from dataclasses import dataclass, replace
from typing import Any

from forerun._errors import SettingError
from forerun._text.schemas.languages import NO_TEXT, Language, either, words
from forerun._text.schemas.lark import literal, repeated
from forerun._text.schemas.objects import BITS, Layout, Members, Next
from forerun._text.schemas.shapes import (
    Array,
    Constants,
    Node,
    Numbers,
    Object,
    Shape,
    Shapes,
    Strings,
)
from forerun._text.schemas.syntax import Syntax

MOST_OPTIONAL = 2_500  # in an object with an order: the parser has items for each at every name
_MOST_ITEMS = 1_000_000


class Values:
    def __init__(self, shapes: Shapes, syntax: Syntax) -> None:
        self.shapes, self.syntax, self.lark = shapes, syntax, syntax.lark
        self._keywords = shapes.keywords
        self._names: dict[Node, str] = {}
        self._waiting: list[Node] = []  # schemas may nest more deeply than Python's calls
        self._braces = Brackets(self, "{", ":", "}", syntax.literals.bare_keys)

    def rule(self, node: Node) -> str:
        if node not in self._names:
            shapes = self.shapes.possible(node)
            if any(isinstance(shape, Array | Object) for shape in shapes):
                self._names[node] = self.lark.new_name()
                self._waiting.append(node)
            else:
                self._names[node] = self.lark.rule(self.options(shapes))
        return self._names[node]

    def finish(self) -> None:
        for node in self._waiting:  # it grows meanwhile
            self.lark.rule(self.options(self.shapes.possible(node)), self._names[node])

    def scalars(self, shapes: list[Shape]) -> tuple[list[Language], Language]:
        """The strings among these shapes, and the spellings of what needs no quotes or rules."""
        values = [v for shape in shapes if isinstance(shape, Constants) for v in shape.values]
        fixed = [value for value in values if isinstance(value, str)]
        strings = [shape.language for shape in shapes if isinstance(shape, Strings)]
        numbers = [s.language for s in shapes if isinstance(s, Numbers) and not s.multiples]
        unquoted = either(self.syntax.unquoted(values), *numbers)
        return strings + ([words(*fixed)] if fixed else []), unquoted

    def options(self, shapes: list[Shape]) -> list[str]:
        strings, unquoted = self.scalars(shapes)
        options = [self.syntax.strings(language) for language in strings]
        options += [option for language in strings for option in self.syntax.shortcuts(language)]
        options += [] if unquoted is NO_TEXT else [self.syntax.raw(unquoted)]
        return options + self.compounds(shapes)

    def compounds(self, shapes: list[Shape]) -> list[str]:
        """The options that are more than a terminal."""
        options = []
        for shape in shapes:
            if isinstance(shape, Array):
                options.append(self._array(shape))
            elif isinstance(shape, Object):
                options.append(self.object(shape, self._braces))
            elif isinstance(shape, Numbers) and shape.multiples:
                skipped = self.syntax.spacing and self.syntax.spacing.skipped
                spacing = {"whitespace_flexible": False, "whitespace_pattern": skipped}
                schema = json.dumps(shape.multiples | {"x-guidance": spacing})
                options.append(self.lark.rule([f"%json {schema}"]))
        return options

    def _may_come(self, node: Node) -> bool:
        return bool(self.shapes.possible(node))

    def object(self, shape: Object, layout: Layout) -> str:
        properties, required = {}, set()
        for name, node in shape.properties.items():
            if name in shape.required and self.shapes.is_possible(node):
                required.add(name)
            elif name in shape.required and node.is_forbidden and self.syntax.is_writable(name):
                node = self.shapes.node([])  # the schema both asks for it and forbids it
            if self._may_come(node):
                properties[name] = node
        others = [(names, node) for names, node in shape.others if self._may_come(node)]
        shape = replace(shape, properties=properties, required=frozenset(required), others=others)
        if not others and shape.least > len(properties):
            self._keywords.give_up("minProperties", "too few properties are possible")
            shape.least = 0
        if layout is self._braces and others and not properties:
            return self._braces.mapping(shape)
        members = Members(self.lark, layout, shape)
        is_ordered = bool(self.syntax.spacing) and shape.has_order
        if not is_ordered and not (self._keywords.strict and len(properties) > members.bits):
            return members.in_any_order()
        if len(properties) - len(required) > MOST_OPTIONAL:
            raise SettingError(f"an object has over {MOST_OPTIONAL:,} optional properties")
        return members.in_order()

    def _array(self, shape: Array) -> str:
        opening, comma, closing = map(self.syntax.sign, "[,]")
        first, least = shape.first, shape.least
        most = shape.most if shape.most is None or shape.most <= _MOST_ITEMS else None
        for index, node in reversed(list(enumerate([*first, shape.rest]))):
            if not self.shapes.is_possible(node):
                least = min(least, index)
            if not self._may_come(node):
                first, most = first[:index], index if most is None else min(most, index)
        if most == 0:
            return f"{opening} {closing}"
        if shape.unique and most != 1 and (items := self._set(shape, least, most)):
            return f"{opening} {items}"
        # Built from the end: `items` is what follows the item before.
        count = max(len(first), 1)
        items = ""
        if most is None or most > count:
            more = self.lark.rule([f"{comma} {self.rule(shape.rest)}"])
            items = repeated(more, max(least - count, 0), most and most - count)
        for index, node in reversed(list(enumerate(first or [shape.rest]))):
            items = self.lark.rule([f"{comma if index else ''} {self.rule(node)} {items}"])
            items += "?" if index >= least else ""
        return f"{opening} {items} {closing}"

    def _set(self, shape: Array, least: int, most: int | None) -> str | None:
        """Items that all differ, and the closing bracket. A bit marks each that has come."""
        shapes = self.shapes.possible(shape.rest)
        lists = [shape.values for shape in shapes if isinstance(shape, Constants)]
        values: dict[Any, Any] = {(isinstance(v, bool), v): v for vs in lists for v in vs}
        if shape.first or len(lists) < len(shapes) or not max(least, 1) <= len(values) <= BITS:
            # This is how pydantic writes set[str] for an answer, and it drops repeats when reading.
            if not (self.syntax.spacing and shape.has_items):
                self._keywords.give_up("uniqueItems", f"the items are not an enum of up to {BITS}")
            return None
        comma, closing = map(self.syntax.sign, ",]")
        item = self.lark.new_name()
        has_room = f"bit_count_lt(_, {min(len(values), most or BITS)})"
        ends = [(f"{comma} {item}::_", has_room), (closing, f"bit_count_ge(_, {least})")]
        after = self.lark.guarded(ends, True)
        rules = (self.lark.rule(self.options([Constants([value])])) for value in values.values())
        items = [(f"{r} {after}::set_bit({i})", f"bit_clear({i})") for i, r in enumerate(rules)]
        self.lark.guarded(items, True, item)
        return self.lark.guarded([(f"{item}::0", True), (closing, least == 0)], False)


@dataclass
class Brackets:
    """The layout of members between brackets, with commas between them."""

    values: Values
    opening: str
    assign: str
    closing: str
    bare_names: bool

    def name(self, names: Language) -> str:
        syntax = self.values.syntax
        return f"{syntax.names(names, self.bare_names)} {syntax.sign(self.assign)}"

    def value(self, node: Node, then: Next) -> str:
        lark, passed = self.values.lark, "::_" if then.parametric else ""
        comma, closing = map(self.values.syntax.sign, (",", self.closing))
        ends = [(f"{comma} {then.rule}{passed}", then.more), (closing, then.end)]
        after = lark.guarded(ends, then.parametric)
        return lark.guarded([(f"{self.values.rule(node)} {after}{passed}", True)], then.parametric)

    def start(self, then: Next) -> str:
        if then.more is False and not self.values.syntax.spacing:  # clients expect "{}"
            return f"{literal(self.opening)} {literal(self.closing)}"
        opening, closing = map(self.values.syntax.sign, (self.opening, self.closing))
        first = then.rule + ("::_" if then.parametric else "")
        rule = self.values.lark.guarded([(first, then.more), (closing, then.end)], then.parametric)
        return f"{opening} {self.values.lark.given(rule, '0') if then.parametric else rule}"

    def mapping(self, shape: Object) -> str:
        """An object that lists no names, and so may be very long."""
        values = self.values
        opening, comma, closing = map(values.syntax.sign, (self.opening, ",", self.closing))
        member = values.lark.rule(f"{self.name(n)} {values.rule(node)}" for n, node in shape.others)
        most = None if shape.most is None or shape.most > _MOST_ITEMS else shape.most
        if most == 0:
            return f"{opening} {closing}"
        more = repeated(f"({comma} {member})", max(shape.least - 1, 0), most and most - 1)
        return f"{opening} ({member} {more}){'' if shape.least else '?'} {closing}"
