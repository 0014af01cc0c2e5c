"""The prompts from which a model writes its text."""

import random

from support.tiny import CHATML, byte_tokenizer

from forerun._formats.handles import ModelFiles
from forerun._text.from_folder import vocabulary_from_folder
from forerun._tune.openings import Openings

THINKING = CHATML + (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
)


def answers(folder, template, questions):
    """The prompts of starts, and of their answers, if the model writes these questions."""
    tokenizer = byte_tokenizer(folder, template)
    openings = Openings(vocabulary_from_folder(folder, ModelFiles()), 300, random.Random(0))
    for question in questions:
        number, start = openings.start()
        answer = openings.answer(number, tokenizer.encode(question).ids, False)
        yield [ids and tokenizer.decode(ids, False) for ids in (start, answer)]


def test_a_question_is_answered_once_and_up_to_its_last_whole_sentence(tmp_path):
    question = " do tides on a small lake differ from those at sea in spring and autumn?"
    (start, answer), (_, again) = answers(tmp_path, CHATML, [question + " And al"] * 2)
    assert start.startswith("<|im_start|>user\n") and "<|im_end|>" not in start
    assert answer == f"{start}{question}<|im_end|>\n<|im_start|>assistant\n"
    assert again is None


def test_a_thinking_model_writes_with_and_without_thoughts(tmp_path):
    pairs = answers(tmp_path, THINKING, [f" a{n} b{n} c{n}" for n in range(20)])
    assert {answer.endswith("</think>\n") for _, answer in pairs} == {True, False}


def test_a_base_model_goes_on_from_a_passage(tmp_path):
    ((start, answer),) = answers(tmp_path, None, [" and so on"])
    assert "<|im_start|>" not in start and answer == f"{start} and so on"
