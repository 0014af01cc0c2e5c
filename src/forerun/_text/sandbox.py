"""Jinja's immutable sandbox, with limits on every way to loop or to grow a value."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from forerun._text.allowance import Allowance
from forerun._text.early_exits import with_early_exits

Watch = Callable[[str], object]

_FIRST_WATCHED = 2**18  # characters
# It is unset during compilation, which also stops Jinja from evaluating constant expressions.
_allowance: contextvars.ContextVar[Allowance] = contextvars.ContextVar("allowance")
_SCOPES = ("_loop_vars", "_block_vars")  # Jinja's own additions to a call's keywords
_MAKERS = (nodes.List, nodes.Tuple, nodes.Dict, nodes.Getitem, nodes.Compare, nodes.Test, nodes.Sub)


def allowance() -> Allowance:
    return _allowance.get()


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        usual = {**self.filters, **filters}
        self.filters = {name: _guarded(name, function) for name, function in usual.items()}
        # No template can spell these names.
        self.filters["<admit>"] = lambda value: allowance().admit(value)
        self.filters["<write>"] = lambda value: allowance().write(value)
        self.filters["<each>"] = _each
        self.filters["<concatenate>"] = _concatenate

    def metered(self, source: str) -> jinja2.Template:
        tree = _Meter().visit(with_early_exits(self.parse(source)))
        return self.from_string(tree.set_environment(self))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        allowance().before_operator(operator, left, right)
        return allowance().admit(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        # The sandbox wraps str.format in a function of its own.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = getattr(function, "__name__", "") if subject is not None else ""
        given = [value for key, value in keywords.items() if key not in _SCOPES]
        if name == "join" and len(args) == 1:
            args = (list(_each(args[0])),)
            allowance().before_call(name, args[0], [subject])
        else:
            allowance().before_call(name, subject if name else None, [*args, *given])
        return allowance().admit(super().call(context, function, *args, **keywords))


def run(template: jinja2.Template, variables: Mapping[str, Any], watch: Watch | None = None) -> str:
    """`watch` is shown the output so far whenever it has doubled, and may raise to end the work."""
    token = _allowance.set(Allowance(variables))
    try:
        if watch is None:
            return template.render(variables)
        pieces, size, due = [], 0, _FIRST_WATCHED
        for piece in template.generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) >= due:
                pieces, due = ["".join(pieces)], 2 * size
                watch(pieces[0])
        return "".join(pieces)
    finally:
        _allowance.reset(token)


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds can change, and so has no known weight


class _Meter(jinja2.visitor.NodeTransformer):
    """Routes what Jinja would compile to plain Python through the sandbox's own filters."""

    def visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("<each>", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("<write>", part) for part in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through("<concatenate>", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, _MAKERS) and _makes_a_value(node):
            return _through("<admit>", node)
        return node


def _makes_a_value(node: nodes.Expr) -> bool:
    if isinstance(node, nodes.Getitem):
        return isinstance(node.arg, nodes.Slice)
    return getattr(node, "ctx", "load") == "load"


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _each(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        allowance().tick()
        yield item


def _concatenate(parts: list[Any]) -> str:
    allowance().require(sum(map(allowance().weight, parts)))
    return str(allowance().admit("".join(map(str, parts))))


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # the subject comes after Jinja's context

    @functools.wraps(function)
    def guarded(*args: Any, **keywords: Any) -> Any:
        subject, rest = args[at], args[at + 1 :]
        if name in ("join", "sum"):
            subject = list(_each(subject))
        given = [*rest, *keywords.values()]
        if name == "format":
            allowance().before_call("%", str(subject), given)
        else:
            allowance().before_call(name, subject, given)
        if name == "sum":  # summing lists is quadratic, so check the time at each item
            subject = _each(subject)
        return allowance().admit(function(*args[:at], subject, *rest, **keywords))

    return guarded
