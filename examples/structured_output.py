"""Get JSON that is sure to fit a schema.

Usage: python examples/structured_output.py [MODEL]
"""

import json
import sys

import forerun

# Every value is bounded, so the answer has to end.
schema = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pet": {"enum": ["dog", "cat", "none"]},
    },
    "required": ["name", "age", "pet"],
    "additionalProperties": False,
}
# The model is not shown the schema, so the prompt says what is wanted.
question = "Maria is 34 and has a cat. Give her name, age and pet as JSON."

with forerun.load(*sys.argv[1:]) as model:
    chat = [{"role": "user", "content": question}]
    result = model.generate(chat, json_schema=schema, temperature=0)

for key, value in json.loads(result.text).items():
    print(f"{key}: {value}")
