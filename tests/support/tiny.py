"""Tiny models, made and saved by transformers."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from support.byte_tokens import CHATML as CHATML
from support.byte_tokens import byte_tokenizer, save_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
END, START_TURN, END_TURN = 0, 1, 2


def spaced_tokenizer(folder):
    """Like Llama 2's: a start token, a space put before the text, and bytes to fall back on."""
    pieces = ["▁", "a", "b", "c", "▁a", "▁b", "▁c", "ab", "▁ab"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("▁a", "b"), ("a", "b")]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
    return save_tokenizer(
        folder, tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def random_model(seed=0, model_type="llama", **overrides):
    """Sizes fit no tile, and weights are large, or mistakes about positions would hide."""
    config = {
        "vocab_size": 259,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 600,
        "bos_token_id": START_TURN,
        "eos_token_id": END_TURN,
        "pad_token_id": None,
    } | overrides
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **config),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(mean=float(is_gain), std=0.3)
    return model.eval()


def save_model(folder, model, **options):
    model.save_pretrained(folder, **options)
    if not (folder / "tokenizer.json").exists():
        byte_tokenizer(folder)
    return folder


def chain_model(folder, ids, vocabulary=259):
    """A real model that follows each of these distinct ids with the next, and then ends."""
    assert len(set(ids)) == len(ids)
    sizes = {"vocab_size": vocabulary, "hidden_size": 288, "num_hidden_layers": 1}
    model = random_model(**sizes, tie_word_embeddings=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(float(parameter.dim() == 1))
        model.model.embed_tokens.weight.copy_(torch.eye(vocabulary, 288))
        model.lm_head.weight[[*ids[1:], END_TURN], ids] = 5
    return save_model(folder, model)


def edit_json(path, **changes):
    """None removes a key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({k: v for k, v in values.items() if k not in changes or v is not None})
    )


def user(text):
    return [{"role": "user", "content": text}]
