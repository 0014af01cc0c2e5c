"""One seed gives one text on every processor. tests/platforms holds others to the same hashes."""

import ast
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from one_text.hashes import CASES, HERE, hashes

import forerun
from forerun import _native

RECORDED = json.loads((HERE / "hashes.json").read_text())
ON_X86 = platform.machine() in ("x86_64", "AMD64")
FUSED = [isa for isa in _native.instruction_sets() if isa != "portable" or not ON_X86]
PACKAGE = Path(forerun.__file__).parent
# IEEE 754 fixes the results of these, or they only look at a number.
EXACT = {
    "ceil",
    "floor",
    "gcd",
    "inf",
    "isclose",
    "isfinite",
    "isqrt",
    "lcm",
    "prod",
    "sqrt",
    "tau",
}
INEXACT = "exp exp2 expm1 log log2 log1p sin cos tan tanh power dot matmul einsum linalg inner"


@pytest.mark.parametrize("isa", FUSED)
@pytest.mark.parametrize("case", CASES)
def test_every_instruction_set_here_gives_the_recorded_hashes(tmp_path, monkeypatch, isa, case):
    monkeypatch.setenv("FORERUN_ISA", isa)
    assert hashes(case, tmp_path) == RECORDED[case]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_process_that_flushes_subnormal_numbers_packs_and_computes_alike(tmp_path, threads):
    """Small weights have subnormal scales. The core leaves the caller's mode as it was."""
    case, tiny = "dense, soft caps", sys.float_info.min
    assert torch.set_flush_denormal(True)
    try:
        assert hashes(case, tmp_path, threads=threads) == RECORDED[case]
        assert tiny / 2 == 0
    finally:
        torch.set_flush_denormal(False)


def test_no_recorded_case_is_dropped():
    assert list(RECORDED) == list(CASES)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nm"), reason="reads ELF symbols")
def test_the_core_takes_nothing_inexact_from_the_maths_library():
    def symbols(*arguments):
        listing = subprocess.check_output(["nm", "--dynamic", *arguments], text=True)
        return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}

    mapped = Path("/proc/self/maps").read_text().split()
    offered = symbols("--defined-only", next(name for name in mapped if "/libm.so" in name))
    assert "sincosf" in offered
    used = offered & symbols("--undefined-only", _native.__file__)
    assert used <= {"nextafterf", "floorf", "sqrt", "sqrtf"}


def _is_inexact(node):
    match node:
        case ast.Attribute(ast.Name("math"), name):
            return name not in EXACT
        case ast.Attribute(ast.Name("np"), name):
            return name in INEXACT.split()
        case ast.BinOp(op=ast.MatMult()) | ast.ImportFrom("math"):
            return True
        case ast.BinOp(ast.Constant(int()), ast.Pow()) | ast.BinOp(right=ast.Constant(int())):
            return False
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)


def test_the_python_that_reads_packs_and_runs_models_has_no_inexact_maths():
    found = [
        f"{path}:{node.lineno}"
        for part in ("_formats", "_models", "_backends/native", "_engine")
        for path in (PACKAGE / part).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if _is_inexact(node)
    ]
    assert found == []
