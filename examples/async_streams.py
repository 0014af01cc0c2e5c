"""Read several answers at once with asyncio, and cancel one that is no longer wanted.

Usage: python examples/async_streams.py [MODEL]
"""

import asyncio
import sys

import forerun


async def answer(model, question, **settings):
    chat = [{"role": "user", "content": question}]
    return "".join([chunk.text async for chunk in model.astream(chat, **settings)])


async def main(model):
    endless = asyncio.create_task(answer(model, "Tell me a story.", ignore_eos=True))

    questions = ["What is the capital of France?", "What is the capital of Italy?"]
    short = [answer(model, question, temperature=0, max_tokens=12) for question in questions]
    for question, text in zip(questions, await asyncio.gather(*short), strict=True):
        print(question, text)

    endless.cancel()  # the model stops work on it too
    try:
        await endless
    except asyncio.CancelledError:
        print("The story was cancelled.")


with forerun.load(*sys.argv[1:]) as model:
    asyncio.run(main(model))
