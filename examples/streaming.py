"""Print an answer as it comes, then where the time went.

Usage: python examples/streaming.py [MODEL]
"""

import sys

import forerun

chat = [{"role": "user", "content": "Why is the sky blue?"}]

with forerun.load(*sys.argv[1:]) as model:
    for chunk in model.stream(chat, max_tokens=60, seed=1):
        print(chunk.text, end="", flush=True)

stats = chunk.stats  # only the last chunk has them
print(f"\n\n{stats.prompt_tokens} tokens read, {stats.generated_tokens} written")
print(f"first after {stats.ttft_ms:.0f} ms, {stats.total_tps:.1f} a second in all")
print(f"{stats.accepted_tokens} of {stats.drafted_tokens} guesses kept")
