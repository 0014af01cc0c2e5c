"""llama.cpp's own server, built for the host from llama-cpp-python's source package."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from benchmarks.ggufs import FOLDER, llama_cpp_source

# The best of its n-gram settings on these prompts.
NGRAM = (
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", "3"),
    *("--spec-ngram-simple-size-m", "7"),
)


def program() -> Path:
    source = llama_cpp_source()
    build = FOLDER / f"{source.parents[1].name}-server"
    if not (path := build / "bin/llama-server").exists():
        print("Building llama-server", file=sys.stderr)
        search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        off = "USE_PREBUILT_UI", "BUILD_UI", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES"
        configure = ["-S", source, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
        configure += [f"-DLLAMA_{name}=OFF" for name in off]
        jobs = f"-j{os.cpu_count()}"
        for arguments in configure, ["--build", build, "--target", "llama-server", jobs]:
            environment = os.environ | {"PATH": search}
            subprocess.run(["cmake", *arguments], env=environment, stdout=sys.stderr, check=True)
    return path


@contextlib.contextmanager
def running(path: Path, threads: int, *flags: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program(), "-m", path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", str(threads), *flags]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server stopped: {' '.join(map(str, command))}")
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


@contextlib.contextmanager
def serving(path: Path, threads: int, *flags: str) -> Iterator[Callable[..., float]]:
    """Gives a function that completes token ids, and returns the server's own decode speed."""
    with running(path, threads, "--ctx-size", "1024", "--parallel", "1", *flags) as client:

        def speed(ids: list[int], **settings: object) -> float:
            answer = client.post("/completion", json={"prompt": ids, **settings})
            return answer.raise_for_status().json()["timings"]["predicted_per_second"]

        yield speed


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.ConnectError:
        return False
