"""Ends a template's loop as soon as a flag has turned all its remaining rounds into nothing.

Not every Jinja has `break`, so authors search with a flag instead. Gemma 4's template does that
for each message over all others, which takes seconds for a thousand messages.
"""

from jinja2 import nodes


def with_early_exits(tree: nodes.Template) -> nodes.Template:
    """Changes the tree in place. What it renders stays the same."""
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(body=[nodes.If() as branch], else_=[], test=None, recursive=False):
                if not _is_flag(branch.test, loop):
                    continue
                # A round that runs nothing cannot change the flag, so all later ones are alike.
                if not branch.body:
                    branch.body = [nodes.Break(lineno=branch.lineno)]
                elif not branch.elif_ and not branch.else_:
                    branch.else_ = [nodes.Break(lineno=branch.lineno)]
    return tree


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Whether the test is like `ns.found` or `not ns.found`, and the loop does not supply `ns`."""
    match test.node if isinstance(test, nodes.Not) else test, loop.target:
        case nodes.Getattr(node=nodes.Name(name=name)), nodes.Name(name=target):
            return name not in (target, "loop")
    return False
