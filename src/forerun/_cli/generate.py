"""`forerun generate`"""

import argparse
import contextlib
import json
import re
import sys
from typing import Any

from forerun import Chunk, Model, Result, SettingError
from forerun._api.model import runtime_of
from forerun._api.runtime import Prompt
from forerun._cli.flags import Quiet, add_model_flags, add_setting_flags, load_model, settings_from
from forerun._cli.inputs import read_input
from forerun._cli.report import report
from forerun._cli.terminal import printable, say, write_text
from forerun._events import Event, chunk_of, result_of
from forerun._settings.fields import whole

_PROMPT_BYTES = 2**26  # many times what the longest context of any model holds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT] [options]"
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="if left out, it is read from standard input")
    add("--prompt-file", metavar="FILE", help="read the prompt from this file")
    add("--system", metavar="TEXT", help="a system message")
    add("--assistant", metavar="TEXT", help="the start of the answer, for the model to go on from")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--num-samples", type=int, default=1, metavar="N", help="answers to give, sharing passes")
    add("--json", action="store_true", help="print each result, with its stats, as a line of JSON")
    add("-q", "--quiet", action=Quiet, help="no progress, reasoning or stats")
    add_model_flags(parser)
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> None:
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
    prompt = _prompt(arguments)

    with load_model(arguments) as model:
        if samples == 1 and not arguments.json:
            _finish(model, _stream(model, prompt, settings, arguments.quiet), arguments)
            return
        for number, result in enumerate(model.generate_batch([prompt], n=samples, **settings)):
            if arguments.json:
                print(json.dumps(result.to_dict()), flush=True)
            else:
                write_text("\n" if number else "")
                _Printer(arguments.quiet).show(result)
                _finish(model, result, arguments)


def _prompt(arguments: argparse.Namespace) -> Prompt:
    text, file = arguments.prompt, arguments.prompt_file
    if text is not None and file is not None:
        raise SettingError("give a prompt or --prompt-file, not both")
    for role in ("system", "assistant") if arguments.raw else ():
        if getattr(arguments, role) is not None:
            raise SettingError(f"--{role} needs the chat template, which --raw turns off")
    if text is None and file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise SettingError("there is no prompt; give it as an argument, --prompt-file or a pipe")
    if text in (None, "-"):
        # The newline that ends a file's last line is not part of what it says.
        text = read_input(file or "-", _PROMPT_BYTES).removesuffix("\n")
    if not (text if arguments.raw else text.strip()):
        raise SettingError("the prompt is empty; give some text")
    if arguments.raw:
        return str(text)
    said = {"system": arguments.system, "user": text, "assistant": arguments.assistant}
    return [{"role": role, "content": said[role]} for role in said if said[role] is not None]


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


def _stream(model: Model, prompt: Prompt, settings: dict[str, Any], quiet: bool) -> Result:
    events: list[Event] = []
    printer = _Printer(quiet)
    with runtime_of(model).generation([prompt], settings).warn_of_notes() as handle:
        for update in handle.stream():
            printer.show(chunk_of(update.events))
            events += update.events
    return result_of(events)


def _finish(model: Model, result: Result, arguments: argparse.Namespace) -> None:
    if result.text or not result.tool_calls:
        write_text("\n")
    for call in result.tool_calls:
        function = call["function"]  # its arguments are JSON already, unless they were cut short
        one_line = re.sub(r"[\r\n\t][ \r\n\t]*", " ", function["arguments"])  # never in a string
        write_text(f'{{"name": "{function["name"]}", "arguments": {one_line}}}\n')
    if not arguments.quiet:
        say("\n" + report(model.info, result.stats, result.finish_reason, result.seed))
