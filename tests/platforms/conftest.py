from pathlib import Path

import pytest
from platforms.rigs import Arm, Windows


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(1500))  # whichever comes first compiles the core


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    with Windows(tmp_path_factory.mktemp("windows")).running() as rig:
        yield rig


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    rig = Arm(tmp_path_factory.mktemp("arm"))
    rig.prepare()
    return rig
