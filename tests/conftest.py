import functools
import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings
from support.families import family_model
from support.tiny import SMOLLM2, random_model, save_model

import forerun

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_configure(config):
    # Under nohup or in the background these are ignored, and the commands under test inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.environ["FORERUN_CONFIG"] = os.devnull  # never the user's own file
    if config.option.markexpr != "gpu":  # or device="auto" would leave the native backend untested
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if sys.platform == "darwin" and platform.machine() == "arm64":
            _hide_apple_gpu(config)


def _hide_apple_gpu(config):
    """No variable does this. Forerun goes by the processor's name, so it gets its other name."""
    platform.machine = lambda: "aarch64"
    torch.backends.mps.is_available = torch.mps.is_available = lambda: False

    folder = tempfile.TemporaryDirectory()  # for the processes that tests start
    config.add_cleanup(folder.cleanup)
    Path(folder.name, "sitecustomize.py").write_text(
        'import platform\nplatform.machine = lambda: "aarch64"\n'
    )
    paths = folder.name, os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(scope="session", autouse=True)
def _packed_cache(tmp_path_factory):
    os.environ["FORERUN_CACHE"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session", autouse=True)
def _no_other_programs_models(tmp_path_factory):
    for variable in ("OLLAMA_MODELS", "FORERUN_LMSTUDIO_MODELS", "LLAMA_CACHE"):
        os.environ[variable] = str(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def tiny_reference():
    return random_model()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, tiny_reference):
    """Shared: copy it before changing it."""
    return save_model(tmp_path_factory.mktemp("tiny"), tiny_reference)


@pytest.fixture(scope="session")
def long_folder(tmp_path_factory):
    """A tiny model with a context of 8,192."""
    return save_model(tmp_path_factory.mktemp("long"), random_model(max_position_embeddings=8192))


@pytest.fixture(scope="session")
def block_folders(tmp_path_factory):
    """Gives the folder of a case in support/families.py. Shared: copy it before changing it."""
    return functools.cache(
        lambda name: save_model(tmp_path_factory.mktemp(name), family_model(name))
    )


@pytest.fixture
def tiny(tiny_folder):
    with forerun.load(tiny_folder, quant="none") as model:
        yield model


@pytest.fixture(scope="session")
def smollm2():
    with forerun.load(SMOLLM2) as model:
        yield model


@pytest.fixture(scope="session")
def smollm2_reference():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).eval()
