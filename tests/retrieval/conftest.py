import functools
import shutil

import pytest
from support.encoders import CROSS_ENCODER, EMBEDDERS, MINILM

import forerun


@pytest.fixture(scope="session")
def embedders(tmp_path_factory):
    """Gives a family's folder, which a test must not change."""
    return functools.cache(lambda name: EMBEDDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def own_copy(embedders, tmp_path):
    return lambda name: shutil.copytree(embedders(name), tmp_path / name)


@pytest.fixture(scope="module")
def minilm():
    with forerun.load(MINILM) as model:
        yield model


@pytest.fixture(scope="module")
def reranker():
    with forerun.load(CROSS_ENCODER) as model:
        yield model
