"""Experts, hybrids, Gemma 4 and Qwen4 on the native backend, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.families import BLOCK_CASES, FULL, LINEAR_ATTENTION, SLIDING, family_model
from support.multimodal import MULTIMODAL, multimodal_model
from support.oracle import assert_mostly_close, greedy_loop, reference_logits, row_kls
from support.saved import edit_tensors, reloaded, with_one_change
from support.tiny import edit_json, save_model

import forerun
from forerun import _native
from forerun._cli import main
from forerun._formats.handles import ModelFiles
from forerun._models.from_folder import open_folder, read_config

IDS = np.random.default_rng(0).integers(0, 259, 300).tolist()


def assert_agrees(folder, reference, ids=IDS):
    with forerun.load(folder, quant="none", context=len(ids)) as model:
        assert_mostly_close(reference_logits(reference, ids), model.logits(ids))


@pytest.fixture
def copied(block_folders, tmp_path):
    return lambda name: shutil.copytree(block_folders(name), tmp_path / name)


@pytest.mark.parametrize("name", BLOCK_CASES)
def test_a_family(block_folders, name, monkeypatch):
    reference, folder = family_model(name), block_folders(name)
    expected = reference_logits(reference, IDS)
    for isa in _native.instruction_sets():
        monkeypatch.setenv("FORERUN_ISA", isa)
        with forerun.load(folder, quant="none", context=300) as model:
            assert_mostly_close(expected, model.logits(IDS))
    monkeypatch.delenv("FORERUN_ISA")
    with forerun.load(folder, quant="none", prefill_chunk=16) as model:
        result = model.generate(IDS[:60], temperature=0, max_tokens=6, ignore_eos=True)
        assert result.tokens == greedy_loop(reference, IDS[:60], 6)
        floats = {t.data_ptr(): t for t in reference.state_dict().values() if t.is_floating_point()}
        assert model.info.parameters == sum(t.numel() for t in floats.values())
        assert model.info.family == BLOCK_CASES[name][0].removesuffix("_text")
    with forerun.load(folder, quant="q8", context=300) as model:
        unrelated = np.median(row_kls(expected, expected[::-1]))
        assert np.median(row_kls(expected, model.logits(IDS))) < unrelated / 10


ODD = {"hidden_size": 72, "intermediate_size": 100}  # sizes that fill no panel or block
SWITCHES = [
    ("granitemoe", ODD | {"num_experts_per_tok": 5, "attention_bias": True}),
    ("granitemoe", {"num_local_experts": 40, "num_experts_per_tok": 1}),
    (
        "granite4",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 50},
    ),
    ("granite4", {"position_embedding_type": "nope"}),
    ("qwen3_moe", ODD | {"norm_topk_prob": False, "moe_intermediate_size": 41}),
    ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 33}),
    ("gpt_oss", {"swiglu_limit": 1.5, "swiglu_alpha": 1.2, "attention_bias": False}),
    ("gpt_oss", {"hidden_size": 72, "intermediate_size": 72, "layer_types": [FULL, SLIDING]}),
    ("qwen3_5", ODD | {"linear_key_head_dim": 10, "linear_value_head_dim": 21}),
    ("qwen3_5", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2, "attention_bias": True}),
    ("qwen3_5", {"layer_types": [LINEAR_ATTENTION] * 3 + [FULL], "tie_word_embeddings": True}),
    ("qwen3_5_moe", ODD | {"shared_expert_intermediate_size": 21, "moe_intermediate_size": 10}),
    ("lfm2", ODD | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ("lfm2", {"layer_types": None, "full_attn_idxs": [0, 3], "block_ffn_dim_multiplier": 1.5}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
    ("lfm2_moe", {"routed_scaling_factor": 2.5, "tie_word_embeddings": False}),
    ("gemma4-e2b", ODD | {"hidden_size_per_layer_input": 10, "use_double_wide_mlp": False}),
    ("gemma4-e2b", {"num_kv_shared_layers": 0, "attention_bias": True}),
    ("gemma4-e2b", {"num_kv_shared_layers": 1, "attention_k_eq_v": True}),
    ("gemma4-a4b", ODD | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259}),
    ("qwen4_exp", ODD | {"hc_count": 3, "hc_lowrank": 9, "output_gate_type": None}),
    ("qwen4_exp", {"indexer_compress_ratio": 3, "indexer_budget": 30, "norm_topk_prob": False}),
    ("qwen4_exp", {"ple_layer_ids": [1, 4], "ngram_size": 4, "heads_per_ngram": 2, "seed": 5}),
    ("qwen4_exp", {"ple_layer_ids": [], "layer_types": [LINEAR_ATTENTION] * 3 + [FULL]}),
    ("ministral3", {"sliding_window": 40}),
]


@pytest.mark.parametrize(("name", "config"), SWITCHES, ids=str)
def test_a_switch(tmp_path, name, config):
    reference = family_model(name, **config)
    assert_agrees(save_model(tmp_path, reference), reference)


def test_n_grams_start_again_after_an_end_token(block_folders):
    ids = [2, 2, *IDS[:9], 2, 7, 2, 8, 9, 2, *IDS[9:30]]
    assert_agrees(block_folders("qwen4_exp"), family_model("qwen4_exp"), ids)


def test_equal_scores_choose_the_lower_experts(tmp_path):
    tied, ordered = family_model("granitemoe"), family_model("granitemoe", num_local_experts=3)
    state = tied.state_dict()
    for key, tensor in state.items():
        if "router" in key:
            tensor.zero_()
    ordered.load_state_dict({k: t[:3] if "sparse_moe" in k else t for k, t in state.items()})
    assert_agrees(save_model(tmp_path, tied), ordered)


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "lfm2_moe", "qwen4_exp"])
def test_tensors_as_transformers_holds_them_in_memory(copied, name):
    reference = family_model(name)
    state = {key: t.clone().contiguous() for key, t in reference.state_dict().items()}
    edit_tensors(folder := copied(name), lambda _: state)
    assert_agrees(folder, reference)


def test_a_router_is_never_rounded_and_a_table_is_never_loaded(block_folders):
    with forerun.load(block_folders("qwen3_moe"), quant="q8") as model:
        vectors = sum(p.numel() for p in family_model("qwen3_moe").parameters() if p.dim() == 1)
        assert model.info.weight_formats["f32"] == vectors + 2 * 6 * 96
    with forerun.load(block_folders("gemma4-e2b"), quant="none") as model:
        assert model.info.parameters - sum(model.info.weight_formats.values()) == 259 * 6 * 32


def test_a_table_outlives_its_files_name_but_not_a_rewriting(copied):
    folder = copied("gemma4-e2b")
    path = folder / "model.safetensors"
    with forerun.load(folder) as model:
        expected = model.logits(IDS[:9])
        path.rename(moved := folder / "moved")
        path.write_bytes(b"another model")
        assert (model.logits(IDS[:9]) == expected).all()
        moved.replace(path)
        path.write_bytes(b"cut short")
        with pytest.raises(forerun.ModelError, match="changed while it was being read"):
            model.logits(IDS[:9])


def test_gpt_oss_with_its_experts_in_mxfp4(copied):
    def rounded(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            shape = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(122, 125, shape, dtype=torch.uint8)
        return tensors

    torch.manual_seed(0)
    edit_tensors(folder := copied("gpt_oss"), rounded)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        attn_implementation="eager",
        dtype=torch.float32,
    ).float()
    assert_agrees(folder, reference)
    with forerun.load(folder, context=300) as model:
        assert list(model.info.weight_formats)[:2] == ["mxfp4", "q8"]
        assert np.median(row_kls(reference_logits(reference, IDS), model.logits(IDS))) < 0.2


def test_ministral_with_its_weights_in_fp8(tmp_path):
    reference = family_model("ministral3")

    def rounded(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
            reference.state_dict()[name].copy_(tensors[name].float() * scale)
        return tensors

    edit_tensors(save_model(tmp_path, reference), rounded)
    how = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(tmp_path / "config.json", quantization_config=how)
    assert_agrees(tmp_path, reference)


def test_gemma_with_unused_keys_in_the_layers_that_borrow(copied):
    def with_unused(tensors):
        lent = {
            k: t for k, t in tensors.items() if ".3.self_attn.k_" in k or ".3.self_attn.v_" in k
        }
        return tensors | {k.replace(".3.", ".5."): -t for k, t in lent.items()}

    edit_tensors(folder := copied("gemma4-e2b"), with_unused)
    assert_agrees(folder, family_model("gemma4-e2b"))


def test_tokens_that_the_makers_suppress_are_not_written(copied):
    folder, asked = copied("gemma4-12b"), {"temperature": 0, "max_tokens": 1}
    first, second = np.argsort(-reference_logits(family_model("gemma4-12b"), IDS[:9])[-1])[
        :2
    ].tolist()
    edit_json(folder / "generation_config.json", suppress_tokens=[first, 999])
    with forerun.load(folder, quant="none") as model:
        assert model.generate(IDS[:9], **asked, logit_bias={3: -1}).tokens == [second]
        assert model.generate(IDS[:9], **asked, logit_bias={first: 0}).tokens == [first]


def test_gemma_with_its_config_as_first_published(copied):
    folder = copied("gemma4-a4b")
    sizes = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    edit_json(folder / "config.json", per_layer_config=None, **sizes)
    assert_agrees(folder, reloaded(folder))


@pytest.mark.parametrize(("model_type", "text", "vision"), MULTIMODAL, ids=lambda x: str(x)[:26])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, model_type, text, vision):
    whole = multimodal_model(model_type, text, vision)
    assert_agrees(save_model(tmp_path, whole), whole, [max(token, 11) for token in IDS])


@pytest.mark.parametrize("name", BLOCK_CASES)
def test_absent_keys_have_the_familys_own_defaults(tmp_path, name):
    model_type, case = BLOCK_CASES[name]
    kept = ("layer_types", "num_hidden_layers", "ple_layer_ids")
    given = {k: v for k, v in case.items() if k in kept or k.startswith("indexer")}
    given |= {"vocab_size": 259, "hidden_size": 256, "intermediate_size": 32, "eos_token_id": 2}
    given = {"num_hidden_layers": 2, "num_attention_heads": 8} | given
    if name == "qwen4_exp":
        given["indexer_head_dim"] = 256
    transformers.AutoConfig.for_model(model_type, **given).save_pretrained(tmp_path)
    explicit = read_model_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": model_type}))
    assert read_model_config(tmp_path) == explicit


def read_model_config(folder):
    family, config = read_config(folder / "config.json", ModelFiles())
    return family.hf.read(config)


REFUSALS = [
    ("granite4", {"layer_types": ["attention", "mamba"]}, "Mamba layers"),
    ("granitemoe", {"num_experts_per_tok": 6}, "6 experts out of 5"),
    ("qwen3_moe", {"num_local_experts": 7}, r"mlp\.gate\.weight.*\[7, 96\]"),
    ("qwen3_5", {"linear_num_key_heads": 4}, "6 linear value heads"),
    ("qwen3_5", {"layer_types": [LINEAR_ATTENTION] * 4}, "without any attention"),
    ("gemma4-e2b", {"use_bidirectional_attention": "all"}, "both directions"),
    ("gemma4-e2b", {"num_kv_shared_layers": 4}, "a layer of each kind"),
    ("gemma4-e2b", {"per_layer_config": {"1": {"hidden_size": 8}}}, "hidden_size in per_layer"),
    ("qwen4_exp", {"indexer_budget": 41}, "multiple of the compression ratio"),
    ("qwen4_exp", {"eos_token_id": 2**31}, "eos_token_id.*a token"),
    ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config of 'awq'"),
]


@pytest.mark.parametrize(("name", "config", "message"), REFUSALS, ids=str)
def test_what_is_not_implemented_is_refused_by_name(copied, name, config, message):
    edit_json((folder := copied(name)) / "config.json", **config)
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(folder)


@pytest.mark.parametrize(
    ("name", "block"),
    [("gpt_oss", "experts"), ("lfm2", "short_conv"), ("gemma4-12b", "layer_scale")],
)
def test_q4_and_exports_refuse_the_blocks_by_name(block_folders, tmp_path, capsys, name, block):
    with pytest.raises(forerun.ModelError, match=f'{block} blocks, which quant="q4" does not'):
        forerun.load(block_folders(name), quant="q4")
    assert main(["export", "-m", str(block_folders(name)), str(tmp_path / "model.gguf")]) == 1
    assert f"has {block} blocks" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt_oss", "lfm2_moe", "gemma4-e2b", "gemma4-a4b", "qwen4_exp"])
def test_a_wrong_value_anywhere_is_a_model_error_or_harmless(copied, name):
    path = copied(name) / "config.json"
    wrongs = ["x", [], [[]], {"a": []}, True, None, 0, 1, -1, 1e-300, 10**400]
    refused = 0
    for values in with_one_change(json.loads(path.read_text()), wrongs):
        path.write_text(json.dumps(values))
        try:
            open_folder(path.parent, None)
        except forerun.ModelError:
            refused += 1
    assert refused > 80
