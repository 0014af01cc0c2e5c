"""A task that takes two tool calls, the second of which needs the result of the first."""

import json
import time

import forerun
from benchmarks.measure import Plan, table_head, table_row

_MODEL = "HuggingFaceTB/SmolLM3-3B"
_MOST_TURNS = 4
_RESULTS = {
    ("find_user", "Alice"): {"user_id": "u42"},
    ("get_orders", "u42"): {"orders": ["a kettle", "two lamps"]},
}


def _tool(name: str, description: str, argument: str) -> dict:
    properties = {argument: {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_TOOLS = [
    _tool("find_user", "Find a user's id by their name", "name"),
    _tool("get_orders", "List the orders of a user", "user_id"),
]


def _attempt(model: forerun.Model, **settings) -> tuple[list[tuple], list[forerun.Result]]:
    """The calls that were made, as a name and the arguments' values, and each turn's result."""
    chat, calls, turns = [{"role": "user", "content": "What has Alice ordered?"}], [], []
    while not turns or (turns[-1].finish_reason == "tool_calls" and len(turns) < _MOST_TURNS):
        turns.append(model.generate(chat, tools=_TOOLS, max_tokens=1000, **settings))
        chat.append(turns[-1].message)
        for call in turns[-1].tool_calls if turns[-1].finish_reason == "tool_calls" else ():
            function = call["function"]
            calls.append((function["name"], *json.loads(function["arguments"]).values()))
            result = json.dumps(_RESULTS.get(calls[-1], {"error": "not found"}))
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return calls, turns


def two_steps(plan: Plan) -> None:
    columns = "reasoning_effort", "Calls", "Answer", "Tokens", "Of reasoning", "Time"
    table_head("SmolLM3-3B at q8, greedy: What has Alice ordered?", *columns)
    with forerun.load(_MODEL, threads=plan.threads) as model:
        for effort in ("none", "medium"):
            began = time.perf_counter()
            calls, turns = _attempt(model, reasoning_effort=effort, temperature=0)
            table_row(
                effort,
                ", ".join(f"{name}({', '.join(values)})" for name, *values in calls),
                " ".join(turns[-1].text.split()),
                str(sum(turn.stats.generated_tokens for turn in turns)),
                str(sum(turn.stats.reasoning_tokens for turn in turns)),
                f"{time.perf_counter() - began:.0f} s",
            )
