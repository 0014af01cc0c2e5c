"""Each family and each switch from safetensors, against transformers."""

import ast
import copy
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from support.families import CASES, FULL, LINEAR, SLIDING, YARN, family_model, longrope
from support.gguf_metadata import gguf_contents, write_values
from support.oracle import PROSE, greedy_loop, mean_kl, reference_logits
from support.saved import edit_tensors, reloaded, with_one_change
from support.scenarios import SCENARIOS, run_scenario
from support.tiny import edit_json, random_model, save_model
from support.torch_devices import load_torch

import forerun
from forerun._models import families
from forerun._models.from_folder import open_folder

NEW_FAMILY = Path(__file__).with_name("new_family")
IDS = np.random.default_rng(0).integers(0, 259, 300).tolist()


def assert_agrees(folder, reference, ids=IDS, **options):
    """What remains is the rounding of keys and values to 16 bits, which grows with the layers."""
    with forerun.load(folder, quant="none", context=len(ids), **options) as model:
        assert mean_kl(reference_logits(reference, ids), model.logits(ids)) < 3e-4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Shared: copy one before changing it."""
    return {name: save_model(tmp_path_factory.mktemp(name), family_model(name)) for name in CASES}


@pytest.fixture
def copied(folders, tmp_path):
    return lambda name: shutil.copytree(folders[name], tmp_path / name)


@pytest.mark.parametrize("name", CASES)
def test_a_family(folders, name):
    reference = family_model(name)
    assert_agrees(folders[name], reference)
    with forerun.load(folders[name], quant="none", prefill_chunk=16) as model:
        result = model.generate(IDS[:60], temperature=0, max_tokens=6, ignore_eos=True)
        assert result.tokens == greedy_loop(reference, IDS[:60], 6)
        assert model.info.parameters == reference.num_parameters()
        assert model.info.family == CASES[name][0].removesuffix("_text")
    with forerun.load(folders[name], quant="q8", context=300) as model:
        expected = reference_logits(reference, IDS)
        unrelated = mean_kl(expected, expected[::-1])
        assert mean_kl(expected, model.logits(IDS)) < unrelated / 20


@pytest.mark.parametrize("name", CASES)
def test_a_family_on_the_torch_backend(folders, name):
    with load_torch(folders[name], context=len(IDS)) as model:
        assert mean_kl(reference_logits(family_model(name), IDS), model.logits(IDS)) < 1e-6


def yarn(**more):
    return {"rope_parameters": YARN | {"rope_theta": 500.0} | more}


WINDOWED = {"use_sliding_window": True, "sliding_window": 33}
SWITCHES = [
    ("mistral", {"sliding_window": 1}),
    ("mistral", {"sliding_window": 32}),
    ("mistral", {"sliding_window": 299, "hidden_act": "gelu_pytorch_tanh"}),
    ("mistral", {"sliding_window": 9, "layer_types": [FULL, SLIDING]}),
    ("llama", {"sliding_window": 9, "logits_scaling": 3.0}),  # keys of other families
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 90.0}}),
    ("llama", {"rope_parameters": longrope(8) | {"original_max_position_embeddings": 99}}),
    ("qwen2", WINDOWED | {"max_window_layers": 1}),
    ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    ("qwen2", yarn(beta_fast=8, beta_slow=2, truncate=False)),
    ("qwen2", yarn(attention_factor=0.8)),
    ("qwen2", yarn(mscale=2.0, mscale_all_dim=0.5)),
    ("qwen3", WINDOWED | {"layer_types": [SLIDING, FULL], "attention_bias": True}),
    ("smollm3", WINDOWED | {"no_rope_layer_interval": 2, "mlp_bias": True}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1], "tie_word_embeddings": False}),
    ("gemma2", {"query_pre_attn_scalar": 99, "attention_bias": True}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma3", {"sliding_window_pattern": 2, "final_logit_softcapping": 4.0}),
    ("gemma3", {"head_dim": 256, "num_hidden_layers": 2, "tie_word_embeddings": False}),
    ("phi4-mini", {"rope_parameters": longrope(6) | {"attention_factor": 1.4}}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("gpt2", {"n_inner": 50, "activation_function": "silu", "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False, "hidden_size": 36}),
]


@pytest.mark.parametrize(("name", "config"), SWITCHES, ids=str)
def test_a_switch(tmp_path, name, config):
    save_model(tmp_path, family_model(name, **copy.deepcopy(config)))
    assert_agrees(tmp_path, reloaded(tmp_path))


def test_longrope_is_fixed_by_the_context(folders):
    reference = family_model("phi4-mini")
    assert_agrees(folders["phi4-mini"], reference, IDS[:200])
    assert_agrees(folders["phi4-mini"], reference, IDS[:201])
    assert forerun.load(folders["phi4-mini"]).info.context == 200
    stretched = forerun.load(folders["phi4-mini"], quant="none", context=600)
    assert mean_kl(reference_logits(reference, IDS)[:50], stretched.logits(IDS[:50])) < 1e-4


def test_yarn_allows_a_context_past_the_stated_length(copied):
    folder = copied("qwen2")
    edit_json(folder / "config.json", max_position_embeddings=150)
    assert forerun.load(folder).info.context == 150
    assert_agrees(folder, family_model("qwen2"))
    with pytest.raises(forerun.SettingError, match="made for 600 tokens"):
        forerun.load(folder, context=601)


OLD_LAYOUTS = [
    ("qwen2", {"rope_theta": 700, "rope_scaling": {"type": "yarn", "factor": 2}}),
    ("qwen2", WINDOWED | {"max_window_layers": 1}),
    ("smollm3", WINDOWED | {"no_rope_layers": None}),
    ("gemma2", {}),
    ("gemma3", {"rope_theta": 900, "rope_local_base_freq": 70, "rope_scaling": LINEAR}),
    ("gemma3", {"sliding_window_pattern": 3}),
    ("phi4-mini", {"rope_scaling": longrope(6)}),
    ("phi4-mini", {"rope_scaling": longrope(6) | {"rope_type": "su"}}),
    ("phi4-mini", {"rope_scaling": longrope(6) | {"rope_type": "yarn"}}),
]


@pytest.mark.parametrize(("name", "config"), OLD_LAYOUTS, ids=str)
def test_the_layout_of_transformers_4(copied, name, config):
    folder = copied(name)
    edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **config)
    assert_agrees(folder, reloaded(folder))


@pytest.mark.parametrize("name", CASES)
def test_absent_keys_have_the_familys_own_defaults(tmp_path, name):
    model_type = CASES[name][0]
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 6, "num_attention_heads": 8}
    usual = transformers.AutoConfig.for_model(model_type, **sizes).to_dict()
    sizes["num_attention_heads"] = math.lcm(8, usual.get("num_key_value_heads", 1))
    if name == "gpt2":
        sizes = {"vocab_size": 259, "n_embd": 48}
    if name == "granite4":
        sizes["layer_types"] = ["attention"] * 6
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **ids)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    save_model(tmp_path, reference.eval())
    explicit = open_folder(tmp_path, None).network.config
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    assert open_folder(tmp_path, None).network.config == explicit
    assert_agrees(tmp_path, reference, IDS[:40])


def test_a_new_family_is_one_file(tmp_path, monkeypatch, request):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(NEW_FAMILY)])
    families.all_families.cache_clear()
    request.addfinalizer(families.all_families.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop(f"{families.__name__}.starcoder2"))
    reference = random_model(model_type="starcoder2", norm_epsilon=0.01)
    assert_agrees(save_model(tmp_path, reference), reference)
    written = write_values(tmp_path / "model.gguf", *gguf_contents(tmp_path))
    assert_agrees(written, reference)
    assert forerun.load(written).info.family == "starcoder2"


def test_no_code_outside_a_family_compares_its_name():
    names = {name for f in families.all_families() for name in (f.name, *f.hf.model_types)}
    found = {
        (path.name, node.value)
        for path in Path(forerun.__file__).parent.rglob("*.py")
        if "families" not in path.parts[-3:]
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    }
    # In GGUF, three kinds of tokenizer and two rules for splitting text have such names too.
    kinds = {
        (file, kind)
        for file in ("from_gguf.py", "to_gguf.py")
        for kind in ("llama", "gpt2", "gemma4")
    }
    kinds |= {("ollama_form.py", "gpt2"), ("split_rules.py", "qwen2"), ("split_rules.py", "lfm2")}
    assert found == kinds | {("local_models.py", "gpt2")}  # and so has a repository on the hub


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma(tmp_path, prefix):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = family_model("gemma3")
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4, eos_token_id=[2, 9]
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    save_model(tmp_path, whole)

    def moved(name):
        old = ("language_model.model.", "model.language_model.")
        return next((prefix + name.removeprefix(p) for p in old if name.startswith(p)), name)

    edit_tensors(tmp_path, lambda tensors: {moved(name): t for name, t in tensors.items()})
    assert_agrees(tmp_path, text)


def test_gpt2_as_it_was_first_saved(copied):
    def as_of_old(tensors):
        masks = {f"h.{i}.attn.bias": torch.ones(1, 1, 4, 4) for i in range(2)}
        return {name.removeprefix("transformer."): t for name, t in tensors.items()} | masks

    edit_tensors(folder := copied("gpt2"), as_of_old)
    assert_agrees(folder, family_model("gpt2"))


@pytest.mark.parametrize("change", [0.0, 0.3])
def test_a_tied_model_that_also_stores_its_head(copied, change):
    def with_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": table + change * table.flip(0)}

    edit_tensors(folder := copied("qwen2"), with_head)
    reference = reloaded(folder)
    assert_agrees(folder, reference)
    assert forerun.load(folder).info.parameters == reference.num_parameters()


REFUSALS = [
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt2", {"activation_function": "gelu"}, "activation 'gelu'"),
    ("gpt2", {"n_layer": 1}, "n_layer.*is 1"),
    ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma3", {"attn_logit_softcapping": 9.0}, "attn_logit_softcapping"),
    ("gemma3", {"rope_parameters": LINEAR}, "rope_parameters.*full_attention"),
    ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "type 'linear_attention'"),
    ("qwen3", {"layer_types": [FULL]}, "layer_types.*2 strings"),
    ("qwen3", {"is_causal": False}, "is_causal"),
    ("qwen2", {"rope_parameters": {FULL: LINEAR}}, "for each layer type"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("llama", {"mlp_bias": False}, r"tensor model\.layers\.0\.mlp\.down_proj\.bias"),
    ("phi4-mini", {"rope_scaling": longrope(5)}, r"rope_scaling\.short_factor.*6 positive"),
    ("phi3", {"intermediate_size": 100}, r"gate_up_proj.*\[320, 96\].*\[200, 96\]"),
]


@pytest.mark.parametrize(("name", "config", "message"), REFUSALS, ids=str)
def test_what_is_not_implemented_is_refused_by_name(copied, name, config, message):
    folder = copied(name)
    edit_json(folder / "config.json", **config)
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(folder)


@pytest.mark.parametrize("name", CASES)
def test_a_wrong_value_anywhere_is_a_model_error_or_harmless(copied, name):
    path = copied(name) / "config.json"
    wrongs = ["x", [], [[]], {"a": []}, True, None, 0, 1, -1, 1e-300, 10**400, float("nan")]
    refused = 0
    for values in with_one_change(json.loads(path.read_text()), wrongs):
        path.write_text(json.dumps(values))
        try:
            open_folder(path.parent, None)
        except forerun.ModelError:
            refused += 1
    assert refused > 80


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A model whose window fits no page, and a draft model whose window is shorter still."""
    models = family_model("gemma2"), family_model("mistral", sliding_window=5)
    return [save_model(tmp_path_factory.mktemp("windowed"), model) for model in models]


@settings(max_examples=25)
@given(scenario=SCENARIOS)
def test_windows_under_the_prefix_cache_and_rejected_drafts(windowed, scenario):
    for folders in (windowed, windowed[::-1]):
        for got, expected in run_scenario(scenario, *folders, {"quant": "q8"}, {"threads": 2}):
            assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.slow
def test_gpt2_on_its_real_weights():
    name = "openai-community/gpt2"
    with forerun.load(name, quant="none") as exact, forerun.load(name) as rounded:
        reference, ids = reloaded(name), exact.tokenizer.encode(PROSE)
        assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(PROSE)
        expected = reference_logits(reference, ids)
        assert mean_kl(expected, exact.logits(ids)) < 1e-5
        assert mean_kl(expected, rounded.logits(ids)) < 0.006
        result = exact.generate(ids[:20], temperature=0, max_tokens=12)
        assert result.tokens == greedy_loop(reference, ids[:20], 12)
