"""Tasks that take two tool calls, the second of which needs the result of the first."""

import json
from typing import NamedTuple

import forerun
from benchmarks.measure import Plan, table_head, table_row

_MODEL = "HuggingFaceTB/SmolLM3-3B"
_MOST_TURNS = 4


class _Step(NamedTuple):
    """A tool with one argument, and the one value for which it has a result."""

    name: str
    description: str
    argument: str
    value: str
    result: dict

    def tool(self) -> dict:
        properties = {self.argument: {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": [self.argument]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


# A question, a word that only a right answer has, and the two steps.
_TASKS = [
    (
        "What has Alice ordered?",
        "kettle",
        _Step("find_user", "Find a user's id by their name", "name", "alice", {"user_id": "u42"}),
        _Step("get_orders", "List the orders of a user", "user_id", "u42", {"orders": ["kettle"]}),
    ),
    (
        "Look up which city Alice lives in, and then tell me the weather there.",
        "17",
        _Step("get_city", "The city where a person lives", "person", "alice", {"city": "Bergen"}),
        _Step("get_weather", "The weather in a city", "city", "bergen", {"temperature_c": 17}),
    ),
    (
        "Where is the parcel of order A17 now?",
        "Leipzig",
        _Step("get_order", "An order's tracking code", "order_id", "a17", {"tracking": "ZX9"}),
        _Step("track", "Where a parcel is, by tracking code", "code", "zx9", {"at": "Leipzig"}),
    ),
]


def _attempt(
    model: forerun.Model, question: str, steps: list[_Step], effort: str
) -> tuple[list[str], list[forerun.Result]]:
    """The calls that were made, and each turn's result."""
    settings = {"tools": [step.tool() for step in steps], "reasoning_effort": effort}
    results = {f"{step.name}({step.value})": step.result for step in steps}
    chat, calls, turns = [{"role": "user", "content": question}], [], []
    while not turns or (turns[-1].finish_reason == "tool_calls" and len(turns) < _MOST_TURNS):
        turns.append(model.generate(chat, max_tokens=600, temperature=0, **settings))
        chat.append(turns[-1].message)
        for call in turns[-1].tool_calls if turns[-1].finish_reason == "tool_calls" else ():
            function = call["function"]
            calls.append(
                f"{function['name']}({', '.join(json.loads(function['arguments']).values())})"
            )
            result = json.dumps(results.get(calls[-1].lower(), {"error": "not found"}))
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return calls, turns


def two_steps(plan: Plan) -> None:
    columns = "Question", "reasoning_effort", "Calls", "Right answer", "Tokens", "Of reasoning"
    table_head("SmolLM3-3B at q8, greedy", *columns)
    with forerun.load(_MODEL, threads=plan.threads) as model:
        for question, word, *steps in _TASKS:
            for effort in ("none", "medium"):
                calls, turns = _attempt(model, question, steps, effort)
                table_row(
                    question,
                    effort,
                    ", ".join(calls),
                    "yes" if turns[-1].finish_reason == "stop" and word in turns[-1].text else "no",
                    str(sum(turn.stats.generated_tokens for turn in turns)),
                    str(sum(turn.stats.reasoning_tokens for turn in turns)),
                )
