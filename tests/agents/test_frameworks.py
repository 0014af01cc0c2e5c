"""Agent libraries complete a streamed tool round trip, given only the server's address."""

import asyncio

import pytest
from support.long_scripted import scripted_site
from support.responses import RESPONSES, call

pytestmark = pytest.mark.slow
QUESTION, ANSWER = "What is the weather in Oslo and in Rome?", "Rain in the north."
CALLS = call("weather", city="Oslo") + call("weather", city="Rome")


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Oslo": "rain", "Rome": "sun"}[city]


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    def script(prompt):
        opening = "" if "<think>" in prompt.rpartition("assistant")[2] else "<think>\n"
        thought = "" if prompt.endswith("</think>\n\n") else f"{opening}Look.\n</think>\n\n"
        return thought + (ANSWER if "<tool_response>" in prompt else CALLS)

    with scripted_site(tmp_path_factory.mktemp("frameworks")) as site:
        site.script = script
        yield site


@pytest.fixture
def site(shared_site, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{shared_site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")
    caplog.set_level("INFO", "forerun")
    shared_site.prompts.clear()
    return shared_site


def assert_round_trip(site, caplog):
    first, second = site.prompts
    assert QUESTION in first and "The weather in a city." in first
    assert CALLS in second
    assert second.index("<tool_response>\nrain") < second.index("<tool_response>\nsun")
    assert f"POST {RESPONSES} 200" in caplog.text and "unknown field" not in caplog.text


def test_pydantic_ai(site, caplog):
    from pydantic_ai import Agent

    async def run():
        async with Agent("openai:local", tools=[weather]).run_stream(QUESTION) as result:
            return [piece async for piece in result.stream_text(delta=True)], result.usage

    pieces, usage = asyncio.run(run())
    assert "".join(pieces) == ANSWER
    assert usage.requests == 2 and usage.cache_read_tokens > len(site.prompts[0])
    assert_round_trip(site, caplog)
    assert "Look." in site.prompts[1]


def test_openai_agents(site, caplog):
    import agents

    agents.set_tracing_disabled(True)

    async def run():
        agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(weather)])
        result = agents.Runner.run_streamed(agent, QUESTION)
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        return [e.delta for e in raw if e.type == "response.output_text.delta"], result

    pieces, result = asyncio.run(run())
    assert "".join(pieces) == result.final_output == ANSWER
    assert_round_trip(site, caplog)
