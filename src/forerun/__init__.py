"""Run language models on your own machine.

    model = forerun.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    print(model.generate([{"role": "user", "content": "Why is the sky blue?"}]).text)

The names here are the whole public interface.
"""

from forerun._api.loading import load
from forerun._api.model import Model, Request
from forerun._api.streams import AsyncStream, Stream
from forerun._api.tokenizer import Tokenizer
from forerun._errors import ContextLengthError, ForerunError, ModelError, SettingError
from forerun._results import Chunk, Info, Logprob, Result, Stats
from forerun._settings.generation import Settings
from forerun._settings.options import Options

__version__ = "0.2.0"

__all__ = [
    "AsyncStream",
    "Chunk",
    "ContextLengthError",
    "ForerunError",
    "Info",
    "Logprob",
    "Model",
    "ModelError",
    "Options",
    "Request",
    "Result",
    "SettingError",
    "Settings",
    "Stats",
    "Stream",
    "Tokenizer",
    "load",
]
