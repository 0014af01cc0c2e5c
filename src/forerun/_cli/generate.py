"""`forerun generate`"""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence

from forerun import Chunk, Model, Result, SettingError
from forerun._api.handle import Update
from forerun._api.model import runtime_of
from forerun._api.runtime import Prompt
from forerun._cli.adapters import choose_adapter
from forerun._cli.attachments import (
    MOST_BYTES,
    Attachment,
    add_attachment_flags,
    message_with,
    picture_named_in,
    read_attachment,
)
from forerun._cli.flags import Quiet, add_model_flags, add_setting_flags, load_model, settings_from
from forerun._cli.inputs import STDIN, piped_input_waits, read_input, stdin_is_piped
from forerun._cli.prefill import updates_after_prefill
from forerun._cli.report import report
from forerun._cli.terminal import printable, say, write_text
from forerun._cli.uses import require_vision
from forerun._events import Event, chunk_of, result_of
from forerun._progress import wanted
from forerun._settings.fields import whole

_PROMPT_BYTES = MOST_BYTES
_UNREAD = (
    "note: standard input was left unread; `--file -` attaches it, `forerun run` joins it to the "
    f"prompt, and `< {os.devnull}` silences this"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT] [options]"
    about = "if left out, it is read from standard input"
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help=about)
    add_flags(parser)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-file", metavar="FILE", help="read the prompt from this file")
    add_attachment_flags(parser, "; - is standard input")
    add("--system", metavar="TEXT", help="a system message")
    add("--assistant", metavar="TEXT", help="the start of the answer, for the model to go on from")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--num-samples", type=int, default=1, metavar="N", help="answers to give, sharing passes")
    add("--json", action="store_true", help="print each result, with its stats, as a line of JSON")
    add("-q", "--quiet", action=Quiet, help="no progress, reasoning or stats")
    add_model_flags(parser)
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompt is None and arguments.prompt_file is None:
        if stdin_is_piped() and STDIN not in inputs_named(arguments):
            arguments.prompt = STDIN
        elif not arguments.file:
            raise SettingError(
                "there is no prompt; give it as an argument, --prompt-file or a pipe"
            )
    answer(arguments)


def answer(arguments: argparse.Namespace, piped: str | Attachment | None = None) -> None:
    """`piped` is the text or the picture on standard input, if the caller has read that."""
    choose_adapter(arguments)
    settings = settings_from(arguments)
    samples = whole(1).check("--num-samples", arguments.num_samples)
    if "logprobs" in settings and not arguments.json:
        raise SettingError("--logprobs shows only in JSON; add --json")
    if arguments.assistant is not None:
        settings.setdefault("continue_final_message", True)
    elif settings.get("continue_final_message"):
        raise SettingError(
            "--continue-final-message needs an answer to go on from; add --assistant"
        )
    attachments = _attachments(arguments)
    if isinstance(piped, Attachment):
        attachments, piped = [*attachments, piped], ""
    prompt = _prompt(arguments, attachments, piped or "")
    pictures = [attachment.name for attachment in attachments if attachment.picture]

    is_unread = piped is None and STDIN not in inputs_named(arguments)
    if is_noted := is_unread and piped_input_waits():
        say(_UNREAD)
    with load_model(arguments) as model:
        _check_pictures(model, pictures, arguments.prompt or "")
        request = runtime_of(model).generation([prompt], settings, n=samples)
        with request.warn_of_notes() as handle:
            eager, shown = samples == 1 and not arguments.json, wanted(arguments.progress)
            updates = updates_after_prefill(
                handle, shown=shown, eager=eager, pictures=len(pictures)
            )
            (_stream if eager else _collect)(model, updates, arguments)
    if is_unread and not is_noted and piped_input_waits():  # from a writer that was slow to start
        say(_UNREAD)


def inputs_named(arguments: argparse.Namespace) -> list[str]:
    """The files that the prompt is to be read from. Standard input is always called STDIN."""
    names = [*arguments.file, STDIN if arguments.prompt == STDIN else arguments.prompt_file]
    return [STDIN if name == "/dev/stdin" else name for name in names if name is not None]


def _attachments(arguments: argparse.Namespace) -> list[Attachment]:
    """Wrong usage is refused before any file is read."""
    if arguments.prompt is not None and arguments.prompt_file is not None:
        raise SettingError("give a prompt or --prompt-file, not both")
    for role in ("system", "assistant") if arguments.raw else ():
        if getattr(arguments, role) is not None:
            raise SettingError(f"--{role} needs the chat template, which --raw turns off")
    if inputs_named(arguments).count(STDIN) > 1:
        raise SettingError("standard input can be read only once; give - in one place")
    return [read_attachment(name) for name in arguments.file]


def _prompt(arguments: argparse.Namespace, attachments: Sequence[Attachment], piped: str) -> Prompt:
    text, file = arguments.prompt, arguments.prompt_file
    has_pictures = any(attachment.picture for attachment in attachments)
    if has_pictures and arguments.raw:
        raise SettingError("a picture needs the chat template, which --raw turns off")
    if text == STDIN or file is not None:
        # The newline that ends a file's last line is not part of what it says.
        text = read_input(file or STDIN, _PROMPT_BYTES).removesuffix("\n")
    said = "".join([*(attachment.text for attachment in attachments), piped, text or ""])
    if not (has_pictures or (said if arguments.raw else said.strip())):
        raise SettingError("the prompt is empty; give some text")
    text = message_with(attachments, piped, text or "", framed=not arguments.raw)
    if arguments.raw:
        return text
    roles = {"system": arguments.system, "user": text, "assistant": arguments.assistant}
    return [{"role": role, "content": roles[role]} for role in roles if roles[role] is not None]


def _check_pictures(model: Model, names: Sequence[str], prompt: str) -> None:
    if names:
        require_vision(model.info, names[0])
    elif "vision" in model.info.capabilities and (path := picture_named_in(prompt)):
        say(f"note: the model gets only the name {path}; --image attaches the picture")


class _Printer:
    """Reasoning goes to standard error, so that standard output holds the answer alone."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._thinking = quiet, False

    def show(self, part: Chunk | Result) -> None:
        if part.reasoning and not self._quiet:
            self._think(("" if self._thinking else "thinking: ") + part.reasoning)
            self._thinking = True
        if self._thinking and (part.text or part.tool_calls or part.finish_reason):
            self._think("\n\n")
            self._thinking = False
        write_text(part.text)

    def _think(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(printable(text), end="", file=sys.stderr, flush=True)


def _stream(model: Model, updates: Iterator[Update], arguments: argparse.Namespace) -> None:
    events: list[Event] = []
    printer = _Printer(arguments.quiet)
    for update in updates:
        printer.show(chunk_of(update.events))
        events += update.events
    _finish(model, result_of(events), arguments)


def _collect(model: Model, updates: Iterator[Update], arguments: argparse.Namespace) -> None:
    outputs: list[list[Event]] = [[] for _ in range(arguments.num_samples)]
    for update in updates:
        outputs[update.output] += update.events
    for number, result in enumerate(map(result_of, outputs)):
        if arguments.json:
            print(json.dumps(result.to_dict()), flush=True)
        else:
            write_text("\n" if number else "")
            _Printer(arguments.quiet).show(result)
            _finish(model, result, arguments)


def _finish(model: Model, result: Result, arguments: argparse.Namespace) -> None:
    if result.text or not result.tool_calls:
        write_text("\n")
    for call in result.tool_calls:
        function = call["function"]  # its arguments are JSON already, unless they were cut short
        one_line = re.sub(r"[\r\n\t][ \r\n\t]*", " ", function["arguments"])  # never in a string
        write_text(f'{{"name": "{function["name"]}", "arguments": {one_line}}}\n')
    if not arguments.quiet:
        say("\n" + report(model.info, result.stats, result.finish_reason, result.seed))
