"""Runs llama.cpp's converter on several folders in one process, since it is slow to start."""

import subprocess
import sys

_DRIVER = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
# The converter knows split rules by a hash of real vocabularies, and these are tiny ones.
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
# It looks for Granite 4's layers under the name that transformers 4 gave them.
from conversion.granite import GraniteHybridModel
GraniteHybridModel.get_attn_layers = lambda self: list(range(self.block_count))
from conversion.qwen import Qwen3_5MoeTextModel, Qwen3_5TextModel
for job in folders:
    folder, _, flag = job.partition("::")
    for kind in Qwen3_5MoeTextModel, Qwen3_5TextModel:  # it leaves its flags on the class
        kind.no_mtp = kind.mtp_only = False
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + flag + ".gguf"]
    if flag:
        sys.argv += flag.split()
    elif "qwen3_5" in folder or "qwen4" in folder:
        sys.argv += ["--no-mtp"] * ("mtp_num" not in open(folder + "/config.json").read())
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert_all(folders):
    """Writes FOLDER.gguf beside each folder. For FOLDER::--flag, it is FOLDER--flag.gguf."""
    from benchmarks.ggufs import llama_cpp_source

    command = [sys.executable, "-c", _DRIVER, llama_cpp_source(), *folders]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
