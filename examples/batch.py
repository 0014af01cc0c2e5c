"""Answer several prompts in the same passes. One that fails does not stop the rest.

Usage: python examples/batch.py [MODEL]
"""

import sys

import forerun

prompts = {
    "France": "The capital of France is",
    "Japan": "The capital of Japan is",
    "Counting": forerun.Request("1, 2, 3, 4,", max_tokens=12),  # with a setting of its own
    "Too long": "and so on " * 200,
}

with forerun.load(*sys.argv[1:], context=256) as model:
    results = model.generate_batch(
        list(prompts.values()), temperature=0, max_tokens=8, stop=[".", "\n"], return_errors=True
    )

for name, result in zip(prompts, results, strict=True):
    if isinstance(result, forerun.ForerunError):
        print(f"{name}: failed, as {result}")
    else:
        print(f"{name}:{result.text}")
