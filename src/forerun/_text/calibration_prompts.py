"""Prompts from which a model generates its own calibration texts. They are model-written."""

import contextlib
import datetime
import functools

from forerun._errors import ForerunError
from forerun._text.chat import encode_chat
from forerun._text.dates import strftime
from forerun._text.vocabulary import Vocabulary

PASSAGES = (
    "The history of",
    "In 1923, the",
    "Scientists have",
    "Once upon a time",
    "import os\n",
    "The city council",
    "Dear",
    "The match ended",
    "She was born in",
    "Theorem 1.",
    "The film",
    "Shares of",
    "The species is",
    "During the war,",
    "function ",
    "The album was",
    "Il était",
    "The river",
    '"I never',
    "Patients with",
    "# ",
    "According to",
)
_REQUESTS = (
    "Explain how a refrigerator works.",
    "Write a Python class for a bank account.",
    "What is 17% of 240? Show your steps.",
    "Write a poem about autumn.",
    "Plan three days in Lisbon for me.",
    "Give me a JSON object that describes a book.",
    "¿Cómo se prepara una tortilla?",
    "Draft an email asking for a later deadline.",
    "请介绍一下长城。",
    "Compare renting and buying a home.",
)
_DAY = datetime.datetime(2025, 1, 1)  # some templates print the date


def calibration_prompts(vocabulary: Vocabulary) -> list[list[int]]:
    """Plain passages, and chats too if the model has a template that works."""
    starts = [vocabulary.encode(passage, True) for passage in PASSAGES]
    with contextlib.suppress(ForerunError):
        for request in _REQUESTS:
            chat = [{"role": "user", "content": request}]
            starts.append(
                encode_chat(
                    vocabulary, chat, None, {"strftime_now": functools.partial(strftime, _DAY)}
                )
            )
    return starts
