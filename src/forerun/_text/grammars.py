"""Writes the one grammar of a whole output: a thought, then an answer or tool calls.

It is in llguidance's form: a list of grammars, of which the first, in Lark, refers to the others.
llguidance matches a terminal greedily and never backtracks, so alternatives that start with the
same text have to be single terminals, or split that text into the same ones.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from forerun._settings.structure import ToolUse
from forerun._text.call_formats import CallFormat
from forerun._text.patterns import NAME, SPACE, TAG, exactly, words
from forerun._text.schemas import Part
from forerun._text.thought_formats import Thinking, ThoughtFormat

_ANY = "(?s:.*)"
# Less than the readers take, so that a model that has to call cannot lose itself in white space.
_ROOM = r"(?: |\n\n|\n[ \t]{0,16})?"
# Until its name comes, a call may be any tool's, and llguidance follows them all at once.
_MOST_TOOLS_NAME_LAST = 16


def output_grammar(
    answer: Part | None,
    calls: tuple[ToolUse, CallFormat, Sequence[Part]] | None,
    thoughts: ThoughtFormat,
    thinking: Thinking,
    token_of: Callable[[str], int | None] | None = None,
) -> list[Part]:
    """`calls` has the grammar of each tool's arguments. With no `answer`, any text is one.

    A user's own terminals may start like a tag. With `token_of`, a thought or a call therefore
    starts with the tag's token, if it has one, which no terminal can take for its text.
    """
    parts = [{"name": "answer", **answer}] if answer else []
    rules, bodies = [], []
    is_free = answer is None and not (calls and calls[0].required)
    opening = header = wrappers = ""
    if in_messages := bool(thoughts.between_messages) and thinking != "no":
        # A thought, an answer and a call have headers that start with the same words.
        header = _layout(thoughts.opening) if thinking == "maybe" else ""
        wrappers = _either([_layout(layout) for layout in thoughts.answer_openings])
    elif thinking == "maybe":
        header, rest = _first_token(thoughts.opening, token_of)
        opening = SPACE * is_free + exactly(rest)

    if calls:
        use, format, arguments = calls
        parts += [{"name": f"f{i}", **part} for i, part in enumerate(arguments)]
        token, rest = _first_token(format.tag, token_of)
        rules += _call_rules(use, format, f"{token} {_exact(rest)}")
        if not is_free:
            bodies.append("calls" if not format.tag else f"{wrappers} calls")
        elif in_messages and not format.tag:
            bodies += ["calls", f"{wrappers} (said {_exact(thoughts.gap)} body | FREE)"]
            rules.append(f"said[lazy]: /{_ANY}{exactly(thoughts.answer_closing)}/")
        else:
            bodies.append("text")
            rules += _text_rules(use, format)
    if answer and not (calls and calls[0].required):
        bodies.append(f"{wrappers} @answer")
    rules.append(f"body: {' | '.join(bodies)}")
    rules.append(f"FREE: /{_ANY}/" + (f" & ~/{opening}{_ANY}/" if opening else ""))

    starts = [] if thinking == "begun" else ["body"]
    if thinking != "no":
        gap = "" if is_free and not in_messages else _exact(thoughts.gap)
        if thoughts.answer_openings and not (is_free or in_messages):
            gap += f" {_choice(thoughts.answer_openings)}"
        starts.append(f"{header} thought {gap} body")
        rules.append(f"thought[lazy]: /{opening}{_ANY}{exactly(thoughts.closing)}/")
        if calls and calls[1].sure_start:
            call_start = "".join(words(calls[1].start_in_thought))
            after = _after_group(*calls[:2], is_free)
            starts.append(f"{'' if in_messages else header} thought_to_call sure_group{after}")
            rules.append(f"thought_to_call[lazy]: /{opening}{_ANY}{call_start}/")
    return [{"lark_grammar": "\n".join([f"start: {' | '.join(starts)}", *rules])}, *parts]


def _first_token(mark: str, token_of: Callable[[str], int | None] | None) -> tuple[str, str]:
    """The tag that starts a mark, as a token if it can be one, and the text that is left."""
    tag = re.match(TAG, mark)
    token = token_of(tag[0]) if tag and token_of else None
    return (f"<[{token}]>", mark[tag.end() :]) if tag and token is not None else ("", mark)


def _call_rules(use: ToolUse, format: CallFormat, first_tag: str) -> list[str]:
    """`calls` is an answer that is nothing else. `group` is what follows the tag."""
    names = [function["name"] for function in use.functions]
    tag, lead = _exact(format.tag), _layout(f" {format.lead}")
    closing = _layout(f" {format.closing}") if format.closing else ""
    rules = [f"call: {_call(format, format.heads, names)}"]
    if format.name_last and len(names) <= _MOST_TOOLS_NAME_LAST:
        head, tail = format.name_last
        named = (f"@f{i} {_layout(' ' + tail.replace(NAME, n))}" for i, n in enumerate(names))
        rules[0] += f" | {_layout(head)} ({' | '.join(named)})"
    rules.append(f"tail: {_choice(t and f' {t}' for t in format.tails)}")

    more = ""
    if use.parallel and format.separators:
        again = f"{tag}?" if format.untagged_at_start else ""
        more = f"({_choice(f' {s}' for s in format.separators)} {again} call)*"
    rules += [f"more: {more} {closing}", f"group: {lead} call more"]
    if format.sure_start:
        heads = [head.removeprefix(format.sure_start) for head in format.heads]
        rules.append(f"sure_group: ({_call(format, heads, names)}) more")
    first = f"{first_tag} group"
    first = f"({first} | call more)" if format.untagged_at_start else first
    return [*rules, f"calls: {first}{_after_group(use, format, is_free=False)}"]


def _call(format: CallFormat, heads: Sequence[str], names: Sequence[str]) -> str:
    """Each word is a terminal, as in a JSON answer, so that an opening brace can begin either."""
    endings: dict[tuple[str, str], list[str]] = {}  # by the words before the name's, and that one
    for head in heads:
        patterns = words(head, _ROOM)
        at = next(at for at, pattern in enumerate(patterns) if NAME in pattern)
        before, after = _terminals(patterns[:at]), _terminals(patterns[at + 1 :])
        endings.setdefault((before, patterns[at]), []).append(after)
    choices = []
    for (before, word), afters in endings.items():
        after = _either(afters)
        named = (f"/{word.replace(NAME, exactly(n))}/ {after} @f{i}" for i, n in enumerate(names))
        choices.append(f"{before} ({' | '.join(named)}) tail")
    return " | ".join(choices)


def _after_group(use: ToolUse, format: CallFormat, is_free: bool) -> str:
    """What may follow a group of calls."""
    if not use.parallel or not format.tag:  # a call that is a message of its own ends the turn
        return ""
    if is_free and not format.untagged_at_start:
        return " text"
    again = "" if format.separators else rf' ("\n"? {_exact(format.tag)} group)*'
    return rf'{again} "\n"?'


def _text_rules(use: ToolUse, format: CallFormat) -> list[str]:
    """`text` is free until a call starts."""
    free, after = "FREE", _after_group(use, format, is_free=True)
    choices, rules = ["tagged group"], []
    if format.untagged_at_start:
        # A head is one terminal here, since free text would swallow its first words.
        any_head = "|".join("".join(words(f" {head} ")) for head in format.heads)
        names = [exactly(function["name"]) for function in use.functions]
        firsts = (f"/{any_head.replace(NAME, name)}/ @f{i}" for i, name in enumerate(names))
        choices.append(f"({' | '.join(firsts)}) tail more")
        any_name = f"(?:{'|'.join(names)})"
        free = "PLAIN"
        rules.append(f"PLAIN: FREE & ~/(?:{any_head.replace(NAME, any_name)}){_ANY}/")
    if format.sure_start:
        choices.append("sure sure_group")
        rules.append(f"sure[lazy]: {free} & /{_ANY}{exactly(format.sure_start)}/")
    tags = "|".join(map(exactly, (format.tag, *format.other_tags)))
    rules.append(f"tagged[lazy]: {free} & /{_ANY}(?:{tags})/")
    if after == " text":
        return [*rules, f"text: ({' | '.join(choices)})* {free}"]
    return [*rules, f"text: ({' | '.join(choices)}){after} | {free}"]


def _exact(text: str) -> str:
    return f"/{exactly(text)}/" if text else ""


def _terminals(patterns: Iterable[str]) -> str:
    # A terminal cannot be empty, so white space alone is an optional one.
    return " ".join(f"/{p.removesuffix('?')}/?" if p == _ROOM else f"/{p}/" for p in patterns)


def _layout(layout: str) -> str:
    return _terminals(words(layout, _ROOM))


def _choice(layouts: Iterable[str]) -> str:
    return _either([_terminals(["".join(words(text, _ROOM))]) if text else "" for text in layouts])


def _either(choices: Sequence[str]) -> str:
    given = [choice for choice in choices if choice]
    return f"({' | '.join(given)}){'?' * (len(given) < len(choices))}" if given else ""
