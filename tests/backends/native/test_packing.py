"""Packed matrices hold what the gguf library says the files mean."""

import gguf
import numpy as np
import pytest
from support.plans import TEAM, lookup_plan

from forerun import _native
from forerun._backends.protocol import Logits, Scores, Span
from forerun._native import Format, Source


def pack(data, source, rows, columns, format):
    out = bytearray(_native.packed_bytes(format, rows, columns))
    assert _native.pack(TEAM, data.tobytes(), source, rows, columns, format, out)
    return _native.Matrix(memoryview(out), format, rows, columns)


def rows_of(matrix):
    """Reads a matrix back by using it as an embedding whose rows are the logits."""
    plan = lookup_plan(matrix, "portable")
    plan.run([Span([[0]], 0, list(range(matrix.rows)), Logits(matrix.rows))])
    out = np.empty((matrix.rows, matrix.columns), np.float32)
    plan.copy_results(_native.RowSet.logits, 0, out)
    return out


@pytest.mark.parametrize(
    ("name", "scales", "formats"),
    [
        ("Q4_0", [0], ["q4", "q8"]),
        ("Q5_0", [0], ["q5", "q8"]),
        ("Q8_0", [0], ["q8"]),
        ("Q4_K", [0, 2], ["q4k"]),
        ("Q5_K", [0, 2], ["q5k"]),
        ("Q6_K", [208], ["q6k"]),
    ],
)
def test_quantised_rows_are_not_rounded_again(name, scales, formats):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (19 * 512 // elements, size), np.uint8)
    for at in scales:
        blocks[:, at : at + 2] = random.normal(size=(len(blocks), 1)).astype("<f2").view(np.uint8)
    expected = gguf.dequantize(blocks, kind).reshape(19, 512)
    for format in formats:
        assert np.array_equal(
            rows_of(pack(blocks, Source[name], 19, 512, Format[format])), expected
        )


@pytest.mark.parametrize(("format", "name"), [("q4", "Q4_0"), ("q8", "Q8_0")])
def test_rounding_is_as_close_as_the_gguf_librarys(format, name):
    weights = np.random.default_rng(1).normal(size=(21, 45)).astype(np.float32)
    weights[3] = 0
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(np.pad(weights, [(0, 0), (0, 19)]), kind), kind)[:, :45]
    ours = rows_of(pack(weights, Source.F32, 21, 45, Format[format]))
    assert np.square(ours - weights).sum() <= 1.0001 * np.square(theirs - weights).sum()


def test_every_finite_half_survives():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(31, -1)
    for format in (Format.f16, Format.f32):
        assert np.array_equal(rows_of(pack(halves, Source.F16, *halves.shape, format)), halves)


@pytest.mark.parametrize(
    "span",
    [
        Span([[1]], 0, [0]),
        Span([[-1]], 0, [0]),
        Span([[0]], 32, [0]),
        Span([[0]], -1, [0]),
        Span([[0]], 0, []),
        Span([[0]], 0, [-1]),
        Span([[0]], 0, [5]),
        Span([[0]], 0, [0], Logits(2)),
        Span([[0]], 0, [0], Scores([40])),
        Span([[0], [0]], 0, [0]),
        Span([[0]], 0, [0], positions=[-1]),
        Span([[0]], 0, [0, 0], positions=[0]),
        Span([[0]], 0, [0, 0], bounds=[1, 1]),
        Span([[0]], 0, [0, 0], bounds=[3, 2]),
    ],
)
def test_the_core_checks_every_index(span):
    matrix = pack(np.ones((5, 40), np.float32), Source.F32, 5, 40, Format.q8)
    plan = lookup_plan(matrix, "portable")
    with pytest.raises(ValueError, match=r"range|page|token|rows|table"):
        plan.run([span])


def test_the_core_checks_buffer_sizes():
    with pytest.raises(ValueError, match="wrong size"):
        _native.Matrix(memoryview(bytearray(64)), Format.q4, 16, 32)
    with pytest.raises(ValueError, match="wrong size"):
        _native.pack(TEAM, bytes(10), Source.F32, 1, 32, Format.q4, bytearray(288))
