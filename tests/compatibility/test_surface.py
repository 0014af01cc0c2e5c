"""Today's public surface holds all of the release's. Additions are free."""

import pytest
from support.command import forerun_command

import forerun
from compatibility.fixed_models import DATA
from compatibility.surface import PARTS, broken, facts, signature_facts
from compatibility.talker import write_talker


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("surface") / "talker")


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_lost(talker, part):
    released = set((DATA / f"surface/{part}.txt").read_text().splitlines())
    problems = broken(released, facts(part, talker))
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("today", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a: 0, False),
        (lambda a, b: 0, False),
        (lambda a, b=2: 0, False),
        (lambda a, c=1: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, /, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_what_counts_as_compatible(today, is_compatible):
    released = set(signature_facts("f()", lambda a, b=1: 0))
    assert (not broken(released, set(signature_facts("f()", today)))) == is_compatible


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"FORERUN_CACHE": "own", "XDG_CACHE_HOME": "xdg"}, "own"),
        ({"XDG_CACHE_HOME": "xdg"}, "xdg/forerun"),
    ],
)
def test_variables_move_the_packed_weights(talker, tmp_path, variables, place):
    environment = {"FORERUN_CACHE": ""} | {k: str(tmp_path / v) for k, v in variables.items()}
    assert forerun_command("generate", "Hi", "-m", talker, environment=environment).returncode == 0
    assert [path.parent for path in tmp_path.rglob("*.packed")] == [tmp_path / place]


def test_a_variable_chooses_the_instruction_set(talker, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "portable")
    with forerun.load(talker) as model:
        assert model.info.instruction_set == "portable"
