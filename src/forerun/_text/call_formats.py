"""How each family lays out its tool calls. Readers, writers and grammars are made from this.

The strings are layouts, as `patterns.py` reads them. Where there are several, each is read and the
first is written.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun._text.notations import GEMMA, JSON, PYTHON, XML, Notation
from forerun._text.patterns import ID, NAME


class CallFormat(NamedTuple):
    """A group of calls is `tag lead call (separator call)* closing`.

    A call is `head arguments tail`. A format with no separator has a group for each call.
    """

    name: str
    tag: str
    lead: str
    heads: tuple[str, ...]
    notation: Notation
    tails: tuple[str, ...] = ("",)
    separators: tuple[str, ...] = ()
    closing: str = ""
    between: str = ""  # written between groups
    untagged_at_start: bool = False  # an answer that starts with a head needs no tag
    # A head begins with this, which is so unlike prose that it starts a call with no tag before
    # it. After the tag, it also ends a thought that the model has not closed.
    sure_start: str = ""
    name_last: tuple[str, str] | None = None  # the head and tail of a call whose name is last
    other_tags: tuple[str, ...] = ()  # that its models also write in place of the tag

    @property
    def start_in_thought(self) -> str:
        """The layout with which a call ends a thought, if one can."""
        return self.sure_start and self.tag + self.lead + self.sure_start

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any] | str]]) -> str:
        """Takes names and arguments. Arguments that were cut short are text, and stay so."""
        written = [
            self.heads[0].replace(NAME, name)
            + (arguments if isinstance(arguments, str) else self.notation.write(arguments))
            + self.tails[0]
            for name, arguments in calls
        ]
        groups = [self.separators[0].join(written)] if self.separators else written
        tag = "" if self.untagged_at_start else self.tag
        return self.between.join(tag + self.lead + group + self.closing for group in groups)


_NAMED = f'{{"name": "{NAME}", "arguments": '
_WITH_PARAMETERS = f'{{"name": "{NAME}", "parameters": '
_TYPED = f'{{"type": "function", "name": "{NAME}", "parameters": '
_TO = f" to=functions.{NAME}"

HERMES = CallFormat(
    "Hermes", "<tool_call>", "\n", (_NAMED,), JSON, ("}",), closing="\n</tool_call>", between="\n"
)
QWEN_XML = CallFormat(
    "Qwen XML",
    "<tool_call>",
    "\n",
    (f"<function={NAME}>\n",),
    XML,
    closing="\n</tool_call>",
    between="\n",
    sure_start="<function=",
)
GEMMA4 = CallFormat("Gemma 4", "<|tool_call>", "", (f"call:{NAME}",), GEMMA, closing="<tool_call|>")
# A call is a message of its own, and ends the turn.
HARMONY = CallFormat(
    "Harmony",
    "",
    "",
    tuple(
        f"{header}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for header in (channel + _TO, _TO + channel)
        for kind in (" <|constrain|>json", " json", " code", " ")
    ),
    JSON,
    between="<|call|><|start|>assistant",
)
MISTRAL_LIST = CallFormat(
    "Mistral's list",
    "[TOOL_CALLS]",
    "[",
    (_NAMED,),
    JSON,
    ("}", f', "id": "{ID}"}}'),
    (", ",),
    "]",
    name_last=('{"arguments": ', f', "name": "{NAME}"}}'),
)
MISTRAL_ARGS = CallFormat(
    "Mistral's [ARGS]", "[TOOL_CALLS]", "", (f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"), JSON
)
PYTHON_CALLS = CallFormat(
    "Python calls",
    "<|tool_call_start|>",
    "[",
    (NAME,),
    PYTHON,
    separators=(", ",),
    closing="]<|tool_call_end|>",
)
LLAMA3 = CallFormat(
    "Llama 3",
    "<|python_tag|>",
    "",
    (_WITH_PARAMETERS, _NAMED, _TYPED),
    JSON,
    ("}",),
    ("; ", "\n"),
    untagged_at_start=True,
)
GRANITE3 = CallFormat(
    "Granite 3",
    "<|tool_call|>",
    "[",
    (_NAMED,),
    JSON,
    ("}",),
    (", ",),
    "]",
    other_tags=("<tool_call>",),
)

CALL_FORMATS = (
    HERMES,
    QWEN_XML,
    GEMMA4,
    HARMONY,
    MISTRAL_LIST,
    MISTRAL_ARGS,
    PYTHON_CALLS,
    LLAMA3,
    GRANITE3,
)
