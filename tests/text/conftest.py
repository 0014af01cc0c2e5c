import pytest
from support.scripted import scripted_models


@pytest.fixture(scope="module")
def saying(tmp_path_factory):
    """saying(call_format, text) is a model that says the text."""
    with scripted_models(lambda: tmp_path_factory.mktemp("scripted")) as saying:
        yield saying
