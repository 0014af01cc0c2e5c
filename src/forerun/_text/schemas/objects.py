"""The rules that say which of an object's members may come next, and when it may end."""

from dataclasses import dataclass
from typing import Protocol

from forerun._text.schemas.languages import Language, words
from forerun._text.schemas.lark import Condition, Lark, all_of, any_of, opposite
from forerun._text.schemas.shapes import Node, Object

BITS = 64  # in a rule's parameter
_COUNT_AT = 48  # if members must be counted, the bits from here on do it
_COUNT = f"[{_COUNT_AT}:{BITS}]"


@dataclass(frozen=True)
class Next:
    """What may follow a value: another member, by `rule`, or the end."""

    rule: str
    more: Condition
    end: Condition
    parametric: bool


class Layout(Protocol):
    """How members are written."""

    def name(self, names: Language) -> str:
        """A name, and what comes between it and its value."""

    def value(self, node: Node, then: Next) -> str:
        """A rule for a value and all that follows it, which is parametric if `then` is."""

    def start(self, then: Next) -> str:
        """The whole object."""


class Members:
    """Each member's rule ends with the rest of the object, so no rule is ever empty."""

    def __init__(self, lark: Lark, layout: Layout, shape: Object) -> None:
        self._lark, self._layout, self._shape = lark, layout, shape
        # Only the members that are not required are counted.
        self._least = max(shape.least - len(shape.required), 0)
        most = None if shape.most is None else shape.most - len(shape.required)
        optional = len(shape.properties) - len(shape.required)
        is_idle = most is None or most >= (2 ** (BITS - _COUNT_AT) if shape.others else optional)
        self._has_room: Condition = is_idle or f"lt({_COUNT}, {most})"
        self._counts = bool(self._least) or not is_idle
        self.bits = _COUNT_AT if self._counts else BITS

    def _has(self, count: int) -> Condition:
        return count <= 0 or f"ge({_COUNT}, {count})"

    def _member(self, names: Language, node: Node, then: Next, counted: bool, change: str) -> str:
        value = self._layout.value(node, then)
        if counted and self._counts:
            value = self._lark.guarded([(self._lark.given(value, f"incr({_COUNT})"), True)], True)
        return f"{self._layout.name(names)} {value}" + (f"::{change}" if then.parametric else "")

    def in_any_order(self) -> str:
        """A bit marks each name that has come. Names beyond the bits may repeat, or be missing."""
        shape = self._shape
        names = sorted(shape.properties, key=lambda name: name not in shape.required)
        marked = names[: self.bits]
        required = min(len(shape.required), len(marked))
        # Names with the same values share a terminal, which keeps a very wide object quick.
        alike: dict[str, tuple[Node, list[str]]] = {}
        rule = self._lark.new_name()
        complete: Condition = not required or f"is_ones([0:{required}])"
        has_spare = any_of(
            bool(shape.others) or len(names) > len(marked),
            len(marked) > required and f"not(is_ones([{required}:{len(marked)}]))",
        )
        more = any_of(opposite(complete), all_of(has_spare, self._has_room))
        then = Next(rule, more, all_of(complete, self._has(self._least)), True)
        options = []
        for bit, name in enumerate(marked):
            node, is_spare = shape.properties[name], bit >= required
            member = self._member(words(name), node, then, is_spare, f"set_bit({bit})")
            options.append((member, all_of(f"bit_clear({bit})", not is_spare or self._has_room)))
        for name in names[self.bits :]:
            node = shape.properties[name]
            alike.setdefault(self._layout.value(node, then), (node, []))[1].append(name)
        for language, node in [(words(*n), node) for node, n in alike.values()] + shape.others:
            options.append((self._member(language, node, then, True, "_"), self._has_room))
        if options:
            self._lark.guarded(options, True, rule)
        return self._layout.start(then)

    def in_order(self) -> str:
        shape, counts = self._shape, self._counts
        rule = self._lark.new_name()
        more = all_of(bool(shape.others), self._has_room)
        then = Next(rule, more, self._has(self._least), counts)
        if shape.others:
            members = [self._member(names, node, then, True, "_") for names, node in shape.others]
            self._lark.guarded([(member, self._has_room) for member in members], counts, rule)
        spare = self._least if shape.others else 0  # optional members that could still come
        for name, node in reversed(shape.properties.items()):
            is_spare = name not in shape.required
            member = self._member(words(name), node, then, is_spare, "_")
            options = [(member, not is_spare or self._has_room)]
            if is_spare:
                skip = then.rule + ("::_" if counts else "")
                options.append((skip, all_of(bool(then.more), self._has(self._least - spare))))
                spare += 1
            rule = self._lark.guarded(options, counts)
            more = not is_spare or then.more is True or self._has_room
            then = Next(rule, more, is_spare and then.end, counts)
        return self._layout.start(then)
