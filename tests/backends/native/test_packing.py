"""Packed matrices hold what the gguf library says the files mean."""

import gguf
import numpy as np
import pytest
from support.plans import TEAM, lookup_plan
from support.tensor_types import (
    FORMATS,
    SCALES,
    cases,
    dequantize,
    ggml_dequantize,
    ggml_quantize,
    random_blocks,
)

from forerun import _native
from forerun._backends.protocol import Logits, Scores, Span
from forerun._formats.tensors import BLOCKS, to_floats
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


@pytest.mark.parametrize("name", cases(FORMATS))
def test_quantised_rows_are_not_rounded_again(name):
    columns = 3 * 2880 if BLOCKS[name][0] <= 64 else 8960
    # Enough blocks to meet every point of the largest grid.
    blocks = random_blocks(name, 31 * columns, np.random.default_rng(0))
    expected = dequantize(blocks, name).reshape(31, columns)
    assert np.array_equal(to_floats(blocks.tobytes(), name), expected.ravel())
    assert _native.exact_format(Source[name]).name == FORMATS[name]
    for format in [FORMATS[name], *["q8"] * (name in ("Q4_0", "Q5_0"))]:
        matrix = pack(blocks, Source[name], 31, columns, Format[format])
        assert np.array_equal(rows_of(matrix), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FORMATS, "F8_E4M3"])
def test_what_llama_cpp_quantises_has_its_values(name):
    random = np.random.default_rng(2)
    weights = random.normal(size=(19, 512)) * np.geomspace(0.01, 1, 19)[:, None]
    blocks = ggml_quantize(weights.astype(np.float32), name)
    expected = ggml_dequantize(blocks, name).reshape(weights.shape)
    assert np.corrcoef(expected.ravel(), weights.ravel())[0, 1] > 0.5
    assert np.array_equal(to_floats(blocks.tobytes(), name), expected.ravel())
    if name in FORMATS:
        matrix = pack(blocks, Source[name], 19, 512, Format[FORMATS[name]])
        assert np.array_equal(rows_of(matrix), expected)


@pytest.mark.parametrize(
    ("name", "most"),
    {"MXFP4": 1, "IQ4_NL": 1, "IQ4_XS": 1.02, "Q3_K": 1.5, "IQ3_XXS": 1.5, "IQ3_S": 1.5}.items(),
)
def test_a_format_is_near_its_types_size(name, most):
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    packed = _native.packed_bytes(Format[FORMATS[name]], 32, 90 * elements)
    assert packed <= most * 32 * 90 * size


def test_every_mxfp4_exponent_is_kept_or_refused():
    blocks = np.random.default_rng(3).integers(0, 256, (256, 17), np.uint8)
    blocks[:, 0] = range(256)
    matrix = pack(blocks[:253], Source.MXFP4, 1, 253 * 32, Format.mxfp4)
    assert np.array_equal(rows_of(matrix)[0], dequantize(blocks[:253], "MXFP4").ravel())
    for block in blocks[253:]:  # these hold weights that are infinite as floats
        out = bytearray(_native.packed_bytes(Format.mxfp4, 1, 32))
        assert not _native.pack(TEAM, block.tobytes(), Source.MXFP4, 1, 32, Format.mxfp4, out)


@pytest.mark.parametrize("name", [name for name in FORMATS if SCALES[name]])
def test_a_scale_that_is_not_finite_is_refused(name):
    format = Format[FORMATS[name]]
    for at in SCALES[name]:
        blocks = random_blocks(name, 512, np.random.default_rng(4))
        blocks[-1, at : at + 2] = 0x00, 0x7C
        out = bytearray(_native.packed_bytes(format, 1, 512))
        assert not _native.pack(TEAM, blocks.tobytes(), Source[name], 1, 512, format, out)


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
        Span([[0]], 0, [0], adapter=0),
        Span([[0]], 0, [0], adapter=-2),
        Span([[0]], 0, [0], offsets=[0]),
        Span([[0]], 0, [0], offsets=[0, -(2**30)]),
        Span([[0]], 0, [0], supplied=[(1, np.ones((1, 40), np.float32))]),
        Span([[0]], 0, [0], supplied=[(-1, np.ones((1, 40), np.float32))]),
        Span([[0]], 0, [0], supplied=[(0, np.ones((2, 40), np.float32))]),
        Span([[0]], 0, [0], supplied=[(0, np.ones((1, 0), np.float32))]),
    ],
)
def test_the_core_checks_every_index(span):
    matrix = pack(np.ones((5, 40), np.float32), Source.F32, 5, 40, Format.q8)
    plan = lookup_plan(matrix, "portable")
    with pytest.raises(ValueError, match=r"range|page|token|rows|table|adapter"):
        plan.run([span])
    if not span.want:
        with pytest.raises(ValueError, match=r"range|page|token|rows|table|adapter"):
            plan.encode([span])


def test_the_core_copies_only_rows_that_it_has():
    plan = _native.Plan("portable", TEAM, ())
    tensor = plan.add_tensor(3, _native.RowSet.all)
    plan.supply(0, tensor, False)
    rows, out = np.arange(6, dtype=np.float32).reshape(2, 3), np.zeros((2, 3), np.float32)
    assert plan.encode([Span([], 0, [0, 0], supplied=[(0, rows)])])
    plan.copy_rows(tensor, out)
    assert np.array_equal(out, rows)
    for shape in (3, 3), (2, 4):
        with pytest.raises(ValueError, match="wrong shape"):
            plan.copy_rows(tensor, np.zeros(shape, np.float32))


def test_the_core_checks_buffer_sizes():
    with pytest.raises(ValueError, match="wrong size"):
        _native.Matrix(memoryview(bytearray(64)), Format.q4, 16, 32)
    with pytest.raises(ValueError, match="wrong size"):
        _native.pack(TEAM, bytes(10), Source.F32, 1, 32, Format.q4, bytearray(288))
