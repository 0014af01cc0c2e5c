"""SmolVLM's real weights, against transformers."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from support.oracle import row_kls
from support.vision import scored_logits, user_with

import forerun
from forerun._api.model import runtime_of

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 192  # two tiles and the whole


def sign(word):
    image = Image.new("RGB", (700, 300), "khaki")
    ImageDraw.Draw(image).text((60, 80), word, fill="navy", font=ImageFont.load_default(120))
    return image


def test_it_agrees_with_transformers():
    chat = user_with(sign("HARBOUR"), "Describe this picture.")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    prompt = processor(text=text, images=[sign("HARBOUR")], size={"longest_edge": 1024})
    answer = (
        " The picture shows the word HARBOUR in dark blue letters on a plain yellow background."
    )
    (ids,), answer = prompt.input_ids, processor.tokenizer.encode(answer, add_special_tokens=False)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    with torch.no_grad():
        pixels = torch.tensor(prompt.pixel_values)
        logits = load(SMOLVLM, dtype=torch.float32)(
            torch.tensor([ids + answer]), pixel_values=pixels
        )
    expected = logits.logits[0, len(ids) - 1 : -1].numpy()
    for quant, most in ("none", 1e-4), ("q8", 1e-2):
        with forerun.load(SMOLVLM, quant=quant, image_max_tokens=TOKENS) as model:
            assert runtime_of(model).ids_and_pictures(chat)[0] == ids
            assert row_kls(expected, scored_logits(model, chat, answer)).mean() < most


def test_it_reads_a_word():
    with forerun.load(SMOLVLM, image_max_tokens=64) as model:
        for word in "WINDOW", "Pelican":
            chat = user_with(sign(word), "What word is written in the picture?")
            assert word.lower() in model.generate(chat, temperature=0, max_tokens=20).text.lower()
