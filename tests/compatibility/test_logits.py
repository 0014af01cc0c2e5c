"""Every family and weight format computes the bits that the release did."""

import json
import platform

import pytest

import forerun
from compatibility.fixed_models import DATA
from compatibility.logit_hashes import CASES, hashes, load_case

RECORDED = json.loads((DATA / "logits/hashes.json").read_text())
ON_X86 = platform.machine() in ("x86_64", "AMD64")


def runs():
    """`make test` has the processor's best kernels, less most calibrations, and a few others."""
    for isa in ("best", "avx2", "portable"):
        for case in CASES:
            if case.endswith("/q4"):
                quick = isa == "best" and case.startswith(("llama/safe", "gemma2/", "gpt2/"))
            else:
                quick = isa == "best" or case.startswith("gemma2/") or "+" in case
            yield pytest.param(isa, case, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("isa", "case"), list(runs()))
def test_the_bits_are_the_releases(tmp_path, monkeypatch, isa, case):
    if isa != "best":
        monkeypatch.setenv("FORERUN_ISA", isa)
    try:
        model = load_case(case, tmp_path)
    except forerun.ForerunError as error:
        if isa == "avx2" and "FORERUN_ISA" in str(error):
            pytest.skip("this processor has no AVX2")
        raise
    with model:
        unfused = ON_X86 and model.info.instruction_set == "portable"
        assert hashes(model) == RECORDED["portable" if unfused else "avx2"][case]


def test_no_recorded_case_is_dropped():
    assert list(RECORDED["avx2"]) == list(RECORDED["portable"]) == CASES
