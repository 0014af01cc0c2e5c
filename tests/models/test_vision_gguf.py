"""Models and mmproj files from llama.cpp's converter, beside transformers and llama.cpp itself."""

import ctypes
import itertools

import numpy as np
import pytest
from support.converter import convert_all
from support.oracle import row_kls
from support.tiny import edit_json, spaced_tokenizer
from support.trained_tokenizers import trained_bpe
from support.vision import (
    VISION_CASES,
    as_published,
    encoded,
    expected_logits,
    expected_rows,
    picture,
    relative_error,
    save_vision_model,
    scored_logits,
    user_with,
)

import forerun

pytestmark = pytest.mark.slow
NAMES = [name for name in VISION_CASES if name != "smolvlm"]
ANSWER = list(range(40, 48))
# A size that nobody rescales, since llama.cpp has other limits; and the option that keeps it so.
SIZES = {"idefic": ((48, 24), None), "gemma3": ((56, 56), None), "gemma4": ((60, 42), 70)}
QWEN_SIZE = (80, 40), 50


def pictures_and_options(name):
    size, tokens = SIZES.get(name[:6], QWEN_SIZE)
    images = [picture(*size), picture(*size[::-1], seed=1)]
    return images, {"quant": "none", "image_max_tokens": tokens}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each model is in a folder of its own, with its mmproj file beside it."""
    root, references, jobs = tmp_path_factory.mktemp("converted"), {}, []
    for name in NAMES:
        folder, more = root / name / "model", {}
        if name == "idefics3":  # llama.cpp needs tiles of whole patches
            more = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
            more["vision"] = {"image_size": 24}
        if name.startswith("qwen3_vl"):  # it does not turn the pairs that the sections leave over
            more["text"] = {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [3, 3, 2]}}
        tokenizer = spaced_tokenizer if name.startswith("gemma4") else trained_bpe
        references[name] = save_vision_model(folder, name, tokenizer, **more), folder
        as_published(folder, name)
        if name == "gemma4-12b":
            edit_json(
                folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"]
            )
        jobs += [folder, f"{folder}::--mmproj", f"{folder}::--mmproj --outtype=q8_0"]
    convert_all(jobs)
    for name in NAMES:
        (quantised,) = (root / name).glob("*q8_0.gguf")
        quantised.rename(root / f"{name}-q8.gguf")
    return references


def peer_results(path, images, ids, row):
    """llama.cpp's rows for the pictures, which fill the runs of `row`; and its last logits."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    sizes = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1}
    peer, params = (
        llama_cpp.Llama(str(path), verbose=False, **sizes),
        mtmd.mtmd_context_params_default(),
    )
    params.use_gpu, params.warmup, params.n_threads, params.flash_attn_type = False, False, 1, 0
    (mmproj,) = path.parent.glob("*mmproj*.gguf")
    context = mtmd.mtmd_init_from_file(bytes(mmproj), peer.model, params)
    bitmaps = [
        mtmd.mtmd_bitmap_init(*each.size, (ctypes.c_uint8 * len(data)).from_buffer_copy(data))
        for each, data in ((each, each.tobytes()) for each in images)
    ]
    marks, chunks = b"a".join([mtmd.mtmd_default_marker()] * 2), mtmd.mtmd_input_chunks_init()
    text = mtmd.mtmd_input_text(marks, len(marks), False, True)
    array = (mtmd.mtmd_bitmap_p_ctypes * 2)(*bitmaps)
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), array, 2) == 0
    every = (
        mtmd.mtmd_input_chunks_get(chunks, n) for n in range(mtmd.mtmd_input_chunks_size(chunks))
    )
    tiles = (chunk for chunk in every if mtmd.mtmd_input_chunk_get_type(chunk) == 1)
    position, batch, rows = llama_cpp.llama_pos(0), llama_cpp.llama_batch_init(512, 0, 1), []
    for is_picture, run in itertools.groupby(ids, lambda id: id == row):
        run = list(run)
        if is_picture:
            arguments = next(tiles), position.value, 0, 512, False, ctypes.byref(position)
            assert mtmd.mtmd_input_chunk_get_n_tokens(arguments[0]) == len(run)
            assert mtmd.mtmd_helper_eval_chunk_single(context, peer.ctx, *arguments) == 0
            width = llama_cpp.llama_model_n_embd_inp(peer.model)
            rows.append(
                np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), (len(run), width)).copy()
            )
            continue
        batch.n_tokens = len(run)
        for n, id in enumerate(run):
            batch.token[n], batch.pos[n], batch.logits[n] = id, position.value + n, True
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
        assert llama_cpp.llama_decode(peer.ctx, batch) == 0
        position.value += len(run)
    logits = np.ctypeslib.as_array(
        llama_cpp.llama_get_logits(peer.ctx), (len(run), peer.n_vocab())
    ).copy()
    llama_cpp.llama_batch_free(batch)
    mtmd.mtmd_input_chunks_free(chunks)
    for bitmap in bitmaps:
        mtmd.mtmd_bitmap_free(bitmap)
    mtmd.mtmd_free(context)
    return np.concatenate(rows), logits


@pytest.mark.parametrize("name", NAMES)
def test_a_model_and_the_mmproj_beside_it(converted, name):
    (reference, folder), (images, options) = converted[name], pictures_and_options(name)
    path, chat = (
        folder.with_suffix(".gguf"),
        user_with("Is", images[0], "like", images[1], "or not?"),
    )
    ids, expected = expected_logits(reference, folder, name, chat, ANSWER)
    tokenizer = folder if name.startswith("gemma4") else None  # GGUF has no room for its prefix
    with forerun.load(path, prefill_chunk=16, tokenizer=tokenizer, **options) as model:
        logits = scored_logits(model, chat, ANSWER)
    rows = np.concatenate([encoded(path, image, **options) for image in images])
    peer_rows, peer_logits = peer_results(
        path, images, ids + ANSWER, reference.config.image_token_id
    )
    assert row_kls(expected[:-1], logits).max() < 4e-4
    assert relative_error(peer_rows, rows) < 1e-3
    if name != "gemma4-e2b":  # llama.cpp knows only by its true width that it reads in order
        assert np.median(row_kls(peer_logits[-len(ANSWER) - 1 : -1], logits)) < 3e-4


@pytest.mark.parametrize("name", NAMES)
def test_a_quantised_mmproj(converted, name):
    (reference, folder), ([image, _], options) = converted[name], pictures_and_options(name)
    options |= {"quant": "auto", "mmproj": folder.parent.with_name(f"{name}-q8.gguf")}
    rows = encoded(folder.with_suffix(".gguf"), image, **options)
    assert 1e-3 < relative_error(expected_rows(reference, folder, name, image), rows) < 0.04


@pytest.mark.parametrize(
    ("model", "encoder", "why"),
    [
        ("qwen3_5", "qwen3_vl", "it has 2 deepstack layers, not 0"),
        ("qwen3_vl", "qwen3_5", "it has 0 deepstack layers, not 2"),
        ("gemma4-e2b", "gemma3", "a gemma3 encoder does not go with a gemma4 model"),
    ],
)
def test_the_encoder_of_a_relative_is_refused(converted, model, encoder, why):
    mmproj = converted[encoder][1].parent.with_name(f"{encoder}-q8.gguf")
    with pytest.raises(forerun.ModelError, match=f"belongs to another model .*{why}"):
        forerun.load(converted[model][1].with_suffix(".gguf"), mmproj=mmproj)


def test_a_gemma3_file_without_the_token_for_a_pictures_rows(converted, tmp_path):
    (reference, folder), ([image, _], options) = converted["gemma3"], pictures_and_options("gemma3")
    chat, path = user_with(image, "What?"), tmp_path / "model.gguf"
    data = folder.with_suffix(".gguf").read_bytes()
    path.write_bytes(data.replace(b"<image_soft_token>", b"<some_other_token>"))
    with forerun.load(path, mmproj=next(folder.parent.glob("*mmproj*")), **options) as model:
        logits = scored_logits(model, chat, ANSWER)
    expected = expected_logits(reference, folder, "gemma3", chat, ANSWER)[1]
    assert row_kls(expected[:-1], logits).max() < 4e-4
