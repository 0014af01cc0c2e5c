"""Files as ollama's converter writes them, with its keys and names, against transformers."""

import gguf
import numpy as np
import pytest
from support.converter import convert_all
from support.families import FULL, SLIDING, family_model
from support.gguf_metadata import gguf_contents, write_values
from support.oracle import assert_mostly_close, reference_logits
from support.tiny import save_model, spaced_tokenizer
from support.trained_tokenizers import SIZE, trained_bpe

import forerun
from forerun._formats.gguf import read_gguf
from forerun._models.ollama_gguf import as_llama_cpp

IDS = np.random.default_rng(0).integers(3, 259, 200).tolist()
VISION = {"v.blk.0.attn_q.weight": np.ones((4, 4)), "mm.mm_input_projection.weight": np.ones(4)}
TOKENIZER = "tokenizer.ggml."


def write(path, architecture, metadata, tensors, written=None):
    """Under the name `written`. A value of None is left out."""
    written = written or architecture
    values = {
        key.replace(f"{architecture}.", f"{written}."): value
        for key, value in metadata.items()
        if value is not None
    }
    return write_values(path, written, values, tensors)


def assert_like(reference, path):
    with forerun.load(path, quant="none", context=200) as model:
        assert_mostly_close(reference_logits(reference, IDS), model.logits(IDS))
        return model.info.notes


def gemma3(folder, scaling, **config):
    ropes = {
        FULL: scaling | {"rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    }
    size = spaced_tokenizer(folder).get_vocab_size()
    reference = family_model("gemma3", vocab_size=size, rope_parameters=ropes, **config)
    for key, parameter in reference.named_parameters():  # or depth would magnify every rounding
        parameter.data = parameter.data * 0.1 - 0.8 if ".post_" in key else parameter.data
    _, metadata, tensors = gguf_contents(save_model(folder, reference))
    for key in list(metadata):
        if key.startswith("gemma3.rope.") or key.endswith(("epsilon", "template", "space_prefix")):
            del metadata[key]
    return reference, metadata | {f"{TOKENIZER}add_padding_token": False}, tensors


def test_gemma3_with_its_encoder_and_no_rope_keys(tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0}
    reference, metadata, tensors = gemma3(tmp_path, scaling, max_position_embeddings=131072)
    for key, last in {"tokens": "<image_soft_token>", "scores": -1.0, "token_type": 3}.items():
        metadata[TOKENIZER + key] = [*metadata[TOKENIZER + key], last]
    path = write(tmp_path / "m.gguf", "gemma3", metadata, tensors | VISION)
    assert assert_like(reference, path) == [
        "the encoder for pictures or sound in its file is not used"
    ]
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, "SABC", strict=True)]
    with forerun.load(path, context=200) as model:
        assert len(model.tokenizer.encode("a b")) == 3  # a start token, and no space before "a"
        assert model.tokenizer.decode(model.tokenizer.encode_chat(messages)[1:]) == (
            "<start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
            "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n"
        )


def test_gemma3_1b_with_its_stray_cap(tmp_path):
    reference, metadata, tensors = gemma3(tmp_path, {"rope_type": "default"}, num_hidden_layers=26)
    metadata |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
    metadata["gemma3.final_logit_softcapping"] = 30.0
    assert_like(reference, write(tmp_path / "m.gguf", "gemma3", metadata, tensors))


def test_ministral3(tmp_path):
    trained_bpe(tmp_path)
    reference = family_model("ministral3", vocab_size=SIZE)
    reference.config.rope_parameters |= {"beta_fast": 8.0, "beta_slow": 2.0}
    save_model(tmp_path, reference)
    reference = type(reference).from_pretrained(tmp_path, attn_implementation="eager")
    reference.config.rope_parameters |= {"beta_fast": 32.0, "beta_slow": 1.0}
    reference.config.save_pretrained(tmp_path)  # as our own writer can express it
    _, metadata, tensors = gguf_contents(tmp_path)
    own = {"rope.scaling.attn_factor": None, "attention.temperature_scale": None}
    own |= {"rope.scaling.beta_fast": 8.0, "rope.scaling.beta_slow": 2.0, "rope.scaling_beta": 0.4}
    own |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    metadata |= {f"mistral3.{key}": value for key, value in own.items()}
    metadata[f"{TOKENIZER}pre"] = "default"
    assert_like(reference, write(tmp_path / "m.gguf", "mistral3", metadata, tensors | VISION))


def test_qwen25vl(tmp_path):
    trained_bpe(tmp_path)
    reference = family_model("qwen2", vocab_size=SIZE)
    _, metadata, tensors = gguf_contents(save_model(tmp_path, reference))
    metadata |= {"qwen2.rope.mrope_section": [2, 3, 3], f"{TOKENIZER}pre": "default"}
    assert_like(reference, write(tmp_path / "m", "qwen2", metadata, tensors | VISION, "qwen25vl"))


@pytest.mark.parametrize(("end", "rule"), [("<|eot_id|>", "llama-bpe"), ("other", None)])
def test_only_llama3_is_given_its_split_rule(tmp_path, end, rule):
    metadata = {f"{TOKENIZER}model": "gpt2", f"{TOKENIZER}tokens": ["a"] * 128009 + [end]}
    file, _ = as_llama_cpp(read_gguf(write_values(tmp_path / "m", "llama", metadata)))
    assert file.metadata.get(f"{TOKENIZER}pre") == rule


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives the reference, and what llama.cpp's converter wrote."""
    root, references = tmp_path_factory.mktemp("converted"), {}
    for name in ("gpt_oss", "qwen3_5", "qwen3_5_moe", "gemma4-a4b", "lfm2"):
        tokenizer = (spaced_tokenizer if "gemma" in name else trained_bpe)(root / name)
        size = tokenizer.get_vocab_size() if "gemma" in name else SIZE
        references[name] = family_model(name, vocab_size=size)
        save_model(root / name, references[name])
    convert_all([root / name for name in references])

    def read(name):
        reader = gguf.GGUFReader(root / f"{name}.gguf")
        fields = reader.fields.items()
        metadata = {k: f.contents() for k, f in fields if not k.startswith(("GGUF.", "general."))}
        return references[name], metadata, {t.name: np.array(t.data) for t in reader.tensors}

    return read


def renamed(tensors, *pairs):
    for old, new in pairs:
        assert any(old in name for name in tensors)
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    return tensors


@pytest.mark.slow
def test_gptoss(converted, tmp_path):
    reference, metadata, tensors = converted("gpt_oss")
    absent = "expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_truncate"
    metadata |= {f"gpt-oss.{key}": None for key in absent} | {f"{TOKENIZER}pre": "default"}
    names = ("attn_output", "attn_out"), ("sinks.weight", "sinks")
    tensors = renamed(tensors, *names, ("post_attention_norm", "ffn_norm"))
    assert_like(reference, write(tmp_path / "m", "gpt-oss", metadata, tensors, "gptoss"))
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.ones((5, 320, 96))
    with pytest.raises(forerun.ModelError, match="pull it again"):
        forerun.load(write(tmp_path / "first", "gpt-oss", metadata, tensors, "gptoss"))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "name"), [("qwen3_5", "qwen35"), ("qwen3_5_moe", "qwen35moe")])
def test_qwen35(converted, tmp_path, case, name):
    reference, metadata, tensors = converted(case)
    own = {"attention.head_count_kv": [0, 0, 2, 0], "attention.recurrent_layers": None}
    own |= {"ssm.v_head_reordered": True, "rope.dimension_sections": [3, 3, 2]}
    metadata |= {f"{name}.{key}": value for key, value in own.items()}
    tensors = renamed(tensors, ("ssm_dt.bias", "ssm_dt")) | VISION | {"mtp.fc.weight": np.ones(4)}
    notes = assert_like(reference, write(tmp_path / "m", name, metadata, tensors))
    assert "the draft head in its file is not used" in notes
    metadata[f"{name}.ssm.v_head_reordered"] = False
    with pytest.raises(forerun.ModelError, match="pull it again"):
        forerun.load(write(tmp_path / "first", name, metadata, tensors))


@pytest.mark.slow
def test_gemma4(converted, tmp_path):
    reference, metadata, tensors = converted("gemma4-a4b")
    metadata |= {f"{TOKENIZER}model": "llama", f"{TOKENIZER}pre": "gemma4"}
    tensors = renamed(tensors, ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))
    tensors |= VISION | {"a.blk.0.conv_dw.weight": np.ones(4)}
    assert_like(reference, write(tmp_path / "m", "gemma4", metadata, tensors))


@pytest.mark.slow
def test_lfm2(converted, tmp_path):
    reference, metadata, tensors = converted("lfm2")
    metadata |= {"lfm2.feed_forward_length": 160, f"{TOKENIZER}pre": "default"}
    tensors = renamed(tensors, ("token_embd_norm", "output_norm"))
    assert_like(reference, write(tmp_path / "m", "lfm2", metadata, tensors))
