"""Experts, hybrids, Gemma 4 and Qwen4 from llama.cpp's converter, beside llama.cpp itself."""

import gguf
import numpy as np
import pytest
from support.converter import convert_all
from support.families import BLOCK_CASES, YARN, family_model
from support.multimodal import MULTIMODAL, multimodal_model
from support.oracle import PROSE, assert_mostly_close, mean_kl, reference_logits, row_kls
from support.saved import edit_tensors, reloaded
from support.tiny import edit_json, save_model, spaced_tokenizer
from support.trained_tokenizers import SIZE, trained_bpe

import forerun
from forerun._cli import main
from forerun._formats.hub_errors import Unavailable

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(3, 259, 300).tolist()
# The converter goes by these names, and knows only those of the published checkpoints.
ARCHITECTURES = {"gemma4-12b": "Gemma4UnifiedForConditionalGeneration"}


def peer_logits(path, ids):
    import llama_cpp

    options = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    peer = llama_cpp.Llama(str(path), logits_all=True, **options)
    peer.eval(ids)
    return np.array(peer.scores[: len(ids)])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("converted"), {}
    for name in BLOCK_CASES:
        folder, is_gemma = root / name, name.startswith("gemma")
        size = spaced_tokenizer(folder).get_vocab_size() if is_gemma else SIZE
        if not is_gemma:
            trained_bpe(folder)
        # llama.cpp truncates yarn's ramp, whatever the file says.
        more = {"rope_parameters": YARN | {"rope_theta": 500.0}} if name == "gpt_oss" else {}
        reference = family_model(name, vocab_size=size, **more)
        save_model(folder, reference)
        if more:
            edit_json(
                folder / "config.json", rope_parameters=more["rope_parameters"] | {"truncate": True}
            )
        if name in ARCHITECTURES:
            edit_json(folder / "config.json", architectures=[ARCHITECTURES[name]])
        files[name] = reference, root / f"{name}.gguf"
    convert_all([root / name for name in BLOCK_CASES])
    # With this version of transformers, the converter loses the ratios.
    dense, ratios = root / "qwen4_exp.gguf", {"qwen4exp.attention.compress_ratios": [0, 0, 4, 0]}
    reference, sparse = files["qwen4_exp"][0], rewritten(dense, root / "sparse.gguf", len, ratios)
    return files | {"qwen4_exp": (reference, sparse), "qwen4_exp-dense": (reference, dense)}


@pytest.mark.parametrize("name", BLOCK_CASES)
def test_a_file_from_llama_cpps_converter(converted, name):
    reference, path = converted[name]
    with forerun.load(path, quant="none", context=300) as model:
        logits = model.logits(IDS)
    assert_mostly_close(reference_logits(reference, IDS), logits)
    assert_mostly_close(peer_logits(path, IDS), logits, usual=3e-4)


def test_qwen4_without_compression_ratios_attends_to_everything_as_in_llama_cpp(converted):
    path = converted["qwen4_exp-dense"][1]
    with forerun.load(path, quant="none") as model:
        assert_mostly_close(peer_logits(path, IDS), model.logits(IDS), usual=3e-4)


def as_published(tensors):
    """Qwen3-VL's experts are (inputs, outputs) on the hub, and the converter relies on that."""
    return {k: t.mT.contiguous() if ".experts." in k else t for k, t in tensors.items()}


def test_the_text_models_of_qwen_vl(tmp_path):
    models, ids = {}, [max(token, 11) for token in IDS]
    for name, text, vision in MULTIMODAL[:3]:
        trained_bpe(folder := tmp_path / name)
        models[folder] = multimodal_model(name, text | {"vocab_size": SIZE}, vision)
        edit_tensors(save_model(folder, models[folder]), as_published)
    convert_all(list(models))
    for folder, reference in models.items():
        expected, paths = reference_logits(reference, ids), [folder.with_suffix(".gguf")]
        with forerun.load(folder, quant="none", context=300) as model:
            assert_mostly_close(expected, model.logits(ids))
        if "moe" not in folder.name:
            paths.append(folder / "written.gguf")
            assert main(["export", "-m", str(folder), "--quant=none", str(paths[1])]) == 0
        for path in paths:
            with forerun.load(path, quant="none", context=300) as model:
                assert_mostly_close(expected, model.logits(ids))
            assert_mostly_close(expected, peer_logits(path, ids), usual=3e-4)


def rewritten(source, target, change, metadata=None):
    """A copy whose tensors `change` has edited, as a dict of arrays."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = (metadata or {}).get(key, field.contents())
            if value is not None:
                writer.add_key_value(key, value, field.types[0], (*field.types[1:], None)[0])
    for key in (metadata or {}).keys() - reader.fields.keys():
        writer.add_uint32(key, metadata[key])
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


SPLITS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", 96),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 6),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", 4),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", 4),
}


def taken_apart(tensors):
    fused = [(name, part) for name in tensors for part in SPLITS if f".{part}." in name]
    assert fused
    for name, part in fused:
        (first, second, rows), whole = SPLITS[part], tensors.pop(name)
        tensors[name.replace(part, first)] = whole[:-rows]
        tensors[name.replace(part, second)] = whole[-rows:]


def experts_fused(tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        parts = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        tensors[name.replace("gate", "gate_up")] = np.concatenate(parts, axis=1)


def with_a_prediction_layer(tensors):
    tensors |= {k.replace("blk.2.", "blk.4."): t for k, t in tensors.items() if "blk.2." in k}
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)


PREDICTING = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
PREDICTING |= {"qwen35.attention.recurrent_layers": [True, True, False, True, False]}


@pytest.mark.parametrize(
    ("name", "change", "metadata"),
    [
        ("qwen3_5", taken_apart, None),
        ("qwen4_exp", taken_apart, None),
        ("qwen3_5_moe", experts_fused, None),
        ("qwen3_5", with_a_prediction_layer, PREDICTING),
    ],
)
def test_files_from_other_versions_of_the_converter(converted, tmp_path, name, change, metadata):
    path = converted[name][1]
    other = rewritten(path, tmp_path / "other.gguf", change, metadata)
    with forerun.load(path, quant="none") as model, forerun.load(other, quant="none") as same:
        assert (model.logits(IDS) == same.logits(IDS)).all()


@pytest.mark.parametrize(
    ("name", "kind", "format"),
    [
        ("gpt_oss", "MXFP4_MOE", "mxfp4"),
        ("qwen3_5_moe", "IQ4_NL", "iq4_nl"),
        ("gemma4-e2b", "Q5_0", "q5"),
        ("lfm2_moe", "Q8_0", "q8"),
    ],
)
def test_quantised_files_run_as_they_are(converted, name, kind, format):
    from benchmarks.ggufs import quantise

    source = converted[name][1]
    path = quantise(source, source.with_name(f"{name}-{kind}.gguf"), kind)
    with forerun.load(path) as packed, forerun.load(path, quant="none") as widened:
        assert next(iter(packed.info.weight_formats)) == format
        exact = widened.logits(IDS)
        ours, theirs = (row_kls(exact, x) for x in (packed.logits(IDS), peer_logits(path, IDS)))
    assert np.median(ours) < 1.5 * np.median(theirs) < 1


@pytest.fixture(scope="module")
def granite():
    from benchmarks.ggufs import GRANITE_MOE

    with forerun.load(GRANITE_MOE, quant="none") as model:
        ids = model.tokenizer.encode(PROSE)
        return ids, model.logits(ids), reference_logits(reloaded(GRANITE_MOE), ids)


def test_granite_moe_on_its_real_weights(granite):
    _, logits, expected = granite
    assert mean_kl(expected, logits) < 1e-3


def test_dense_granite_4_on_its_real_weights():
    name = "ibm-granite/granite-4.0-350m"
    try:
        model = forerun.load(name, quant="none")
    except Unavailable as error:
        pytest.skip(f"a mirror may lack this model: {error}")
    with model:
        ids = model.tokenizer.encode(PROSE)
        assert mean_kl(reference_logits(reloaded(name), ids), model.logits(ids)) < 1e-4
