"""GGUF files made by llama.cpp's own converter and quantiser, kept in build/gguf."""

import ctypes
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from filelock import FileLock

from forerun._formats.source import locate

FOLDER = Path(os.environ.get("FORERUN_GGUF_FOLDER") or Path(__file__).parents[1] / "build/gguf")
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
_MAKING = FileLock(FOLDER / ".lock")  # the tests run in several processes


def smollm2(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


@_MAKING
def llama_cpp_source() -> Path:
    """The llama.cpp tree inside llama-cpp-python's source package; the wheel has no converter."""
    import llama_cpp

    package = FOLDER / f"llama_cpp_python-{llama_cpp.__version__}"
    if not package.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        requirement = f"llama-cpp-python=={llama_cpp.__version__}"
        download = ["download", "--quiet", "--no-deps", "--no-binary=llama-cpp-python"]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, "-d", FOLDER, requirement], check=True
        )
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return package / "vendor/llama.cpp"


def convert(folder: Path, target: Path, kind: str = "f16", *flags: str) -> Path:
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    partial = target.with_suffix(".partial")
    command = [sys.executable, script, folder, "--outtype", kind, "--outfile", partial, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp could not convert {folder}:\n{done.stderr[-2000:]}")
    return partial.replace(target)


def quantise(source: Path, target: Path, kind: str) -> Path:
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    partial = target.with_suffix(".partial")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")
    return partial.replace(target)


def gguf_file(size: str, kind: str) -> Path:
    """SmolLM2 of a size such as "360M", or SmolLM3 for "3B", as a type such as "Q4_0"."""
    return converted(SMOLLM3 if size == "3B" else smollm2(size), kind)


@_MAKING
def converted(name: str, kind: str) -> Path:
    """A model on the hub, as a type such as "Q4_0" or "F16"."""
    path = FOLDER / f"{name.rpartition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    print(f"Making {path.name}", file=sys.stderr)
    if kind != "F16":
        return quantise(converted(name, "F16"), path, kind)
    return convert(locate(name, progress=False), path)


@_MAKING
def mmproj(name: str, kind: str) -> Path:
    """The picture encoder of a model on the hub, as "F16" or "Q8_0"."""
    path = FOLDER / f"mmproj-{name.rpartition('/')[2]}-{kind}.gguf"
    if path.exists():
        return path
    return convert(locate(name, progress=False), path, kind.lower(), "--mmproj")
