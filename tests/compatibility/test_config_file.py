"""The config file that the manual first showed means what it meant."""

import json
import shutil

from support.command import forerun_command
from support.tiny import user

import forerun
from compatibility.fixed_models import DATA


def test_the_default_and_both_presets(tmp_path):
    folder = shutil.copytree(DATA / "config", tmp_path / "config")
    for source in ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "models/small.gguf"):
        shutil.copytree(DATA / "model", folder / source)  # a path wins over a name

    def answer(*flags):
        config = {"FORERUN_CONFIG": str(folder / "config.toml")}
        flags = "--quant=none", "--seed=1", "--max-tokens=20", "--json", *flags
        done = forerun_command("generate", "Hi", *flags, environment=config)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["text"]

    messages = [{"role": "system", "content": "Answer in one sentence."}, *user("Hi")]
    with forerun.load(DATA / "model", quant="none") as model:
        expected = model.generate(messages, temperature=0.3, stop="\n\n", seed=1, max_tokens=20)
    assert answer() == expected.text
    assert json.loads(answer("-m", "places-1.0")) == "Oslo"
