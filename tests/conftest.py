import os

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings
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
    if config.option.markexpr != "gpu":  # or device="auto" would leave the native backend untested
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _packed_cache(tmp_path_factory):
    os.environ["FORERUN_CACHE"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def tiny_reference():
    return random_model()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, tiny_reference):
    """Shared: copy it before changing it."""
    return save_model(tmp_path_factory.mktemp("tiny"), tiny_reference)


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
