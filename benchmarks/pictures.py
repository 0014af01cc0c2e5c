"""How soon SmolVLM's first token follows a picture: beside its peers, and from the caches."""

import base64
import contextlib
import functools
import io
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import httpx
from PIL import Image, ImageDraw, ImageFont

import forerun
from benchmarks import llama_server
from benchmarks.ggufs import converted, mmproj
from benchmarks.measure import Plan, alternate, median_ratio, seconds, table_head, table_row

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZE = 2048, 512  # every runner takes this as four tiles and the whole: 320 tokens
_QUESTION = "What is written in the picture?"
_numbers = itertools.count()

Ask = Callable[[bytes], int]  # answers with one token, and returns the prompt's length


def run(plan: Plan) -> None:
    with forerun.load(MODEL, threads=plan.threads) as model:
        _beside_peers(model, plan)
        _again(model, plan.rounds)
        _beside_a_stream(model)


def _beside_peers(model: forerun.Model, plan: Plan) -> None:
    with contextlib.ExitStack() as stack:
        files = {"mmproj": mmproj(MODEL, "Q8_0"), "threads": plan.threads}
        from_gguf = stack.enter_context(forerun.load(converted(MODEL, "Q8_0"), **files))
        sides: dict[str, Ask] = {
            "Forerun, q8": functools.partial(_ask, model),
            "Forerun, the Q8_0 files": functools.partial(_ask, from_gguf),
            "transformers, float32": _transformers(plan.threads),
        }
        for kind in "Q8_0", "F16":
            flags = "--mmproj", str(mmproj(MODEL, kind)), "--ctx-size", "2048", "--parallel", "1"
            server = llama_server.running(converted(MODEL, "Q8_0"), plan.threads, *flags)
            sides[f"llama.cpp, Q8_0 with the {kind} mmproj"] = functools.partial(
                _ask_server, stack.enter_context(server)
            )
        tokens = {name: ask(_new_picture()) for name, ask in sides.items()}
        timed = {name: functools.partial(_time_new, ask) for name, ask in sides.items()}
        figures = alternate(timed, plan.rounds)
    table_head("A new picture", "Runner", "Prompt tokens", "First token, s", "Times Forerun's q8")
    for name, times in figures.items():
        ratio = median_ratio(times, figures["Forerun, q8"])
        table_row(name, str(tokens[name]), f"{statistics.median(times):.2f}", f"{ratio:.2f}")


def _again(model: forerun.Model, rounds: int) -> None:
    asks = {
        "new": {},
        "again": {},
        "again, with another question": {"question": "Which colours does it have?"},
        "again, after other words": {"before": "Here is a picture."},
    }
    figures: dict[str, list[float]] = {name: [] for name in asks}
    for _ in range(rounds):
        picture = _new_picture()
        for name, words in asks.items():
            chat = _chat(picture, **words)
            figures[name].append(model.generate(chat, max_tokens=1).stats.ttft_ms)
    table_head("The same picture", "Request", "First token, ms", "Times sooner")
    for name, times in figures.items():
        ratio = median_ratio(figures["new"], times)
        table_row(name, f"{statistics.median(times):.0f}", f"{ratio:.0f}")


def _beside_a_stream(model: forerun.Model) -> None:
    settings: dict[str, Any] = {"max_tokens": 4000, "ignore_eos": True, "speculate": "off"}
    table_head("Another answer's tokens", "While", "Median gap, ms", "Longest gap, ms")
    with model.stream("Once upon a time", **settings) as story:

        def gaps(duration: float) -> list[float]:
            times = [time.perf_counter()]
            while times[-1] - times[0] < duration:
                next(story)
                times.append(time.perf_counter())
            return [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)]

        gaps(0.3)
        found = {"alone": gaps(1)}
        with model.stream(_chat(_new_picture()), max_tokens=1):
            found["a picture is encoded"] = gaps(2)
    for name, each in found.items():
        table_row(name, f"{statistics.median(each):.0f}", f"{max(each):.0f}")


def _new_picture() -> bytes:
    image, file = Image.new("RGB", _SIZE, "khaki"), io.BytesIO()
    words = f"Harbour {next(_numbers)}"
    ImageDraw.Draw(image).text((80, 100), words, "navy", ImageFont.load_default(280))
    image.save(file, "PNG")
    return file.getvalue()


def _chat(picture: bytes, question: str = _QUESTION, before: str = "") -> list[dict[str, Any]]:
    url = "data:image/png;base64," + base64.b64encode(picture).decode()
    parts: list[dict[str, Any]] = [{"type": "text", "text": before}] if before else []
    parts += [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def _time_new(ask: Ask) -> float:
    return seconds(functools.partial(ask, _new_picture()))


def _ask(model: forerun.Model, picture: bytes) -> int:
    return model.generate(_chat(picture), max_tokens=1).stats.prompt_tokens


def _ask_server(client: httpx.Client, picture: bytes) -> int:
    answer = client.post("/v1/chat/completions", json={"messages": _chat(picture), "max_tokens": 1})
    return answer.raise_for_status().json()["usage"]["prompt_tokens"]


def _transformers(threads: int) -> Ask:
    import torch
    import transformers

    torch.set_num_threads(threads)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def ask(picture: bytes) -> int:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)
        return inputs.input_ids.shape[1]

    return ask
