"""The readers against canitoolcall's recorded and rendered outputs of real models."""

import dataclasses
import functools
import itertools
import random
import re

import pytest
from canitoolcall import checks
from canitoolcall.fixtures import load_family, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from forerun._events import chunk_of
from forerun._settings.structure import tool_use
from forerun._text import call_formats as calls
from forerun._text import thought_formats as thoughts
from forerun._text.calls import CallReader
from forerun._text.output_parser import OutputParser
from forerun._text.reasoning import ReasoningSplitter
from forerun._text.stop_strings import StopStrings

# By the start of a fixture's family and model. The first that fits counts.
FORMATS = {
    "qwen3-hermes": (calls.HERMES, thoughts.THINK),
    "qwen3-xml": (calls.QWEN_XML, thoughts.THINK),
    "gemma4": (calls.GEMMA4, thoughts.GEMMA4),
    "gpt-oss": (calls.HARMONY, thoughts.HARMONY),
    "mistral mistralai/Mistral-7B": (calls.MISTRAL_LIST, thoughts.THINK),
    "mistral mistralai/Magistral-Small-2506": (calls.MISTRAL_ARGS, thoughts.THINK),
    "mistral": (calls.MISTRAL_ARGS, thoughts.MISTRAL),
    "llama meta-llama/Llama-3": (calls.LLAMA3, thoughts.THINK),
}
# The kinds that docs/tools.md explains.
CUT_SHORT = {
    "gemma4/truncated-before-close",
    "gemma4/truncated-mid-string",
    "gemma4/truncated-second-parallel-call",
    "gpt-oss/harmony-truncated-in-arguments",
    "llama/l3-truncated-inside-parameters",
    "mistral/v13think-truncated-in-arguments",
    "qwen3-hermes/bug-sglang-30480-truncated-mid-arguments",
    "qwen3-hermes/truncated-mid-arguments-no-thinking",
    "qwen3-hermes/truncated-mid-arguments-thinking",
    "qwen3-hermes/truncated-second-parallel-call",
    "qwen3-hermes/vllm-invalid-json-missing-brace",
    "qwen3-xml/q38-truncated-in-parameter",
}
NO_SUCH_TOOL = {"gpt-oss/llamacpp-builtin-python-recipient"}


def formats_of(fixture):
    name = f"{fixture.family} {fixture.reference_model}"
    return next((formats for start, formats in FORMATS.items() if name.startswith(start)), None)


ALL = load_fixtures()
FIXTURES = [fixture for fixture in ALL if formats_of(fixture)]


def parse(fixture, pieces, formats):
    call_format, thought_format = formats
    use = tool_use(fixture.tools, "auto", True)
    thinking = thoughts.thinking_after(fixture.generation_prompt or "", thought_format)
    splitter = ReasoningSplitter(thought_format, thinking, call_start=call_format.start_in_thought)
    parser = OutputParser(splitter, StopStrings(()), use and CallReader(call_format, use, b"key"))
    events = []
    for piece in pieces:
        parser.push(piece, False, events)
    parser.push("", True, events)
    said = chunk_of(events)
    functions = [call["function"] for call in said.tool_calls]
    found = tuple(ParsedToolCall(f["name"], f["arguments"]) for f in functions)
    return ParseResult(said.text or None, said.reasoning or None, found)


@functools.cache
def family_of(slug):
    return load_family(slug)


def failures(fixture, formats):
    """The models' own tokenizers are not at hand, so a token here is a marker or a short word."""
    family, text, chance = family_of(fixture.family), fixture.raw_output, random.Random(fixture.id)
    tokens = re.findall("|".join([*map(re.escape, family.markers), r"(?s: ?\w{1,5}|.)"]), text)
    feeds = {"token": tokens, "one": list(text)}
    for seed in range(4):
        units = feeds["token" if seed % 2 else "one"]
        cuts = [0, *(at for at in range(1, len(units)) if chance.random() < 0.25), len(units)]
        feeds[f"rand:{seed}:8"] = ["".join(units[a:b]) for a, b in itertools.pairwise(cuts)]
    streams = {name: parse(fixture, pieces, formats) for name, pieces in feeds.items()}
    whole = parse(fixture, [text], formats)
    assert all(stream == whole for stream in streams.values()), "the pieces changed the result"
    rows = checks.run_checks(fixture, family, Observation(whole, streams))
    return [row.detail for row in rows if row.status not in (Status.PASS, Status.SOFT_PASS)]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.id)
def test_a_fixture_passes_unless_the_docs_say_why(fixture):
    found = failures(fixture, formats_of(fixture))
    assert bool(found) == (fixture.id in CUT_SHORT | NO_SUCH_TOOL), found[:1]


def test_at_least_95_in_100_pass():
    failing = [fixture for fixture in FIXTURES if failures(fixture, formats_of(fixture))]
    assert len(FIXTURES) > 270
    assert len(failing) <= 0.05 * len(FIXTURES)


@pytest.mark.parametrize(
    "fixture",
    [f for f in ALL if "Llama-4" in f.reference_model and f.expected and f.expected.tool_calls],
    ids=lambda fixture: fixture.id,
)
def test_python_calls_are_read(fixture):
    """There are no fixtures of LFM's. Those of Llama 4 have the same calls between other tags."""
    inner = fixture.raw_output.removeprefix("<|python_start|>").removesuffix("<|python_end|>")
    tagged = dataclasses.replace(fixture, raw_output=f"<|tool_call_start|>{inner}<|tool_call_end|>")
    assert not failures(tagged, (calls.PYTHON_CALLS, thoughts.THINK))
