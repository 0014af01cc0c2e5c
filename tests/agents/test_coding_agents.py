"""The real Codex CLI and opencode edit a file through the server."""

import itertools
import re

import pytest
from support.coding_agents import AFTER, BEFORE, DONE, THOUGHT, runs_in_namespace

pytestmark = pytest.mark.slow
ROUTES = {"codex": "/v1/responses", "opencode": "/v1/chat/completions"}
TURNS = {"codex": 2, "codex-patching": 2, "opencode": 3}  # opencode reads a file before it edits


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return runs_in_namespace(tmp_path_factory.mktemp("agents"))


@pytest.mark.parametrize("name", TURNS)
def test_the_file_is_edited(runs, name):
    run = runs[name]
    assert (run["status"], run["file"], run["stdout"].strip()) == (0, AFTER, DONE), run["stderr"]
    requests = {tuple(line.split()[:3]) for line in run["log"] if not line.startswith("note")}
    assert requests == {("POST", ROUTES[name.partition("-")[0]], "200")}
    assert not [line for line in run["log"] if "unknown field" in line]


@pytest.mark.parametrize("name", TURNS)
def test_later_turns_read_only_what_is_new(runs, name):
    counts = re.findall(r"prompt=(\d+) cached=(\d+) generated=(\d+)", "\n".join(runs[name]["log"]))
    turns = [[*map(int, turn)] for turn in counts if int(turn[0]) > 20_000]  # a title is short
    assert len(turns) == TURNS[name]
    for (prompt, _, generated), (_, cached, _) in itertools.pairwise(turns):
        assert cached >= prompt + generated - 1  # the model has never read its last token
    assert max(runs[name]["prompts"], key=len).count(THOUGHT) == TURNS[name] - 1


def test_codex_is_offered_all_but_its_hosted_tools(runs):
    offered = re.findall(r'"function": \{"name": "([^"]+)"', runs["codex"]["prompts"][0])
    assert {"exec_command", "multi_agent_v1__spawn_agent"} <= set(offered)
    assert "web_search" not in offered
    assert any(re.match("note: .*web_search", line) for line in runs["codex"]["log"])


def test_codex_recognises_a_full_context(runs):
    run = runs["codex-overflowing"]
    assert "ran out of room in the model's context window" in run["stderr"]
    assert run["file"] == BEFORE
