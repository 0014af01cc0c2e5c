"""Options that are given for several models, some of which are still on the hub."""

import pytest
from support.encoders import bert
from support.fake_hub import FakeHub

from forerun import ForerunError
from forerun._server.offering import ModelSpec, Offering


def test_only_an_encoder_is_downloaded_despite_a_shared_context(tiny_folder, tmp_path, monkeypatch):
    (encoder := tmp_path / "encoder").mkdir()
    folders = {"o/chat": tiny_folder, "o/vectors": bert(encoder)}
    shared = {"options": {"context": 10**6}, "shared": {"context"}, "settings": {}}
    with FakeHub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path)
        for name, folder in folders.items():
            files = (file for file in folder.rglob("*") if file.is_file())
            hub.repositories[name] = {
                f.relative_to(folder).as_posix(): f.read_bytes() for f in files
            }
        offering = Offering([ModelSpec(source=name, **shared) for name in folders], print)
        chat, vectors = offering.named
        with pytest.raises(ForerunError, match="context"):
            offering.fetch(chat)
        assert hub.weight_bytes == 0
        offering.fetch(vectors)
        assert hub.weight_bytes > 0 and vectors.uses == ["embedding"]
        hub.shutdown()
