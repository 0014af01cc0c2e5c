"""Let the model call a function, and answer from its result.

Usage: python examples/tool_calls.py [MODEL]

A model that was trained on tools' results, such as HuggingFaceTB/SmolLM3-3B, answers in its own
words. The small default one may only repeat the result.
"""

import json
import sys

import forerun

FORECASTS = {"Lima": "cloudy, 19 C", "Oslo": "snow, -3 C", "Paris": "sunny, 23 C"}

get_weather = {
    "name": "get_weather",
    "description": "Get the weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(FORECASTS)}},
        "required": ["city"],
    },
}
tools = [{"type": "function", "function": get_weather}]
settings = {"tools": tools, "temperature": 0, "reasoning_effort": "none"}
chat = [{"role": "user", "content": "What is the weather in Paris?"}]

with forerun.load(*sys.argv[1:]) as model:
    # Small models seldom call a tool unasked. With a larger one, leave `tool_choice` out.
    result = model.generate(chat, tool_choice="required", parallel_tool_calls=False, **settings)
    chat.append(result.message)
    for call in result.tool_calls:
        city = json.loads(call["function"]["arguments"])["city"]
        print(f"{call['function']['name']}({city!r}) -> {FORECASTS[city]}")
        chat.append({"role": "tool", "tool_call_id": call["id"], "content": FORECASTS[city]})

    print(model.generate(chat, tool_choice="none", max_tokens=40, **settings).text)
