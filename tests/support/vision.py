"""Tiny random models that take pictures, and what transformers makes of a chat with them.

`save_vision_model(folder)` gives the cheapest, in which a picture takes 4 to 20 rows.
"""

import copy
import json
from types import SimpleNamespace

import gguf
import numpy as np
import torch
import transformers
from PIL import Image

from forerun._api.opening import equipped, open_model
from forerun._backends.choose import open_backends
from forerun._formats.handles import ModelFiles
from forerun._formats.source import locate
from forerun._settings.options import resolve_options
from support.families import ALL_CASES
from support.gguf_metadata import gguf_contents, write_values
from support.saved import edit_tensors
from support.tiny import byte_tokenizer
from support.trained_tokenizers import trained_bpe

_TEXT = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 2000}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_TILES = [f"<row_{line}_col_{column}>" for line in range(1, 5) for column in range(1, 5)]

# `tokens` are a picture's row, what comes before and after its rows, and any others.
_SMOL = SimpleNamespace(
    tokens=["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
    marker="<image>",
    processor=transformers.Idefics3ImageProcessorPil,
    vision=_TOWER | {"image_size": 26, "patch_size": 6},  # its patches leave two pixels over
    settings=_COLOURS | {"size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
    outer={"scale_factor": 2},
)
_GEMMA3 = SimpleNamespace(
    tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<pad>"],
    marker="<start_of_image>",
    processor=transformers.Gemma3ImageProcessorPil,
    vision=_TOWER | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
    settings=_COLOURS | {"size": {"height": 56, "width": 56}, "image_seq_length": 49},
    outer={"mm_tokens_per_image": 49},  # more than the window
)
_QWEN = SimpleNamespace(
    tokens=["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    marker="<|vision_start|><|image_pad|><|vision_end|>",
    processor=transformers.Qwen2VLImageProcessorPil,
    vision={"hidden_size": 64, "intermediate_size": 72, "depth": 3, "num_heads": 4}
    | {"patch_size": 4, "num_position_embeddings": 25, "out_hidden_size": 96},
    settings=_COLOURS | {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 3200}},
    outer={},
)
_GEMMA4 = SimpleNamespace(
    tokens=["<|image|>", "<|image>", "<image|>"],
    marker="<|image|>",
    processor=transformers.Gemma4ImageProcessorPil,
    vision=_TOWER
    | {"num_key_value_heads": 4, "head_dim": 16, "patch_size": 2, "position_embedding_size": 420},
    settings={"patch_size": 2, "max_soft_tokens": 70},
    outer={},
)
_UNIFIED = copy.copy(_GEMMA4)
_UNIFIED.vision = {"patch_size": 2, "mm_embed_dim": 96, "output_proj_dims": 96}
_UNIFIED.outer = {"audio_config": {"audio_embed_dim": 32}}

_LLAMA = {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _MROPE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Name -> model_type, the kind of encoder, and changes to the text and vision configs.
VISION_CASES = {
    "idefics3": ("idefics3", _SMOL, _LLAMA, {}),
    "smolvlm": ("smolvlm", _SMOL, _LLAMA, {"hidden_act": "gelu"}),
    "gemma3": ("gemma3", _GEMMA3, ALL_CASES["gemma3"][1], {}),
    "qwen3_vl": ("qwen3_vl", _QWEN, _QWEN3, {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN, _QWEN3 | _EXPERTS, {"deepstack_visual_indexes": [1]}),
    "qwen3_5": ("qwen3_5", _QWEN, ALL_CASES["qwen3_5"][1], {}),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN, ALL_CASES["qwen3_5_moe"][1], {}),
    "gemma4-e2b": ("gemma4", _GEMMA4, ALL_CASES["gemma4-e2b"][1], {"use_clipped_linears": True}),
    "gemma4-a4b": (
        "gemma4",
        _GEMMA4,
        ALL_CASES["gemma4-a4b"][1] | {"use_bidirectional_attention": "vision"},
        {"standardize": True},
    ),
    "gemma4-12b": (
        "gemma4_unified",
        _UNIFIED,
        ALL_CASES["gemma4-12b"][1] | {"use_bidirectional_attention": "vision"},
        {},
    ),
}


def _template(marker):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def save_vision_model(
    folder, name="idefics3", tokenizer=byte_tokenizer, vision=(), text=(), **settings
):
    """Returns transformers' model. `settings` change the preprocessor's config."""
    model_type, kind, usual, own = copy.deepcopy(VISION_CASES[name])
    tokens = tokenizer(folder)
    tokens.add_special_tokens(kind.tokens)
    tokens.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_template(kind.marker))
    text = _TEXT | usual | dict(text) | {"vocab_size": tokens.get_vocab_size()}
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    row, start, end = map(tokens.token_to_id, kind.tokens[:3])
    ids = {"image_token_id": row, "vision_start_token_id": start, "vision_end_token_id": end}
    parts = {"text_config": text, "vision_config": kind.vision | own | dict(vision)}
    config = transformers.AutoConfig.for_model(model_type, **parts, **ids, **kind.outer)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            _randomize(key, tensor, model_type)
    model.save_pretrained(folder)
    kind.processor(**kind.settings | settings).save_pretrained(folder)
    return model


def as_published(folder, name):
    """Stores the tensors as the makers did, where transformers now saves them otherwise."""
    if name == "gemma3":
        old, new = "vision_tower.", "vision_tower.vision_model."
        edit_tensors(folder, lambda tensors: {k.replace(old, new): t for k, t in tensors.items()})
    if name == "qwen3_vl_moe":
        edit_tensors(
            folder,
            lambda ts: {k: t.mT.contiguous() if "experts." in k else t for k, t in ts.items()},
        )


def mmproj_contents(model):
    """The arguments of write_values for the "idefics3" model's mmproj file."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): tensor.numpy()
        for name, tensor in model.state_dict().items()
        if name.startswith(("model.vision_model.", "model.connector."))
    }
    own = _COLOURS | {"projection_dim": 96, "image_size": 26, "preproc_image_size": 52}
    own |= {"patch_size": 6, "projector.scale_factor": 2, "attention.head_count": 4}
    own |= {"embedding_length": 64, "feed_forward_length": 72, "block_count": 2}
    general = {"has_vision_encoder": True, "projector_type": "idefics3", "use_gelu": True}
    general |= {f"vision.{key}": value for key, value in own.items()}
    return "clip", {f"clip.{key}": value for key, value in general.items()}, tensors


def save_vision_gguf(folder):
    """Writes model.gguf and mmproj.gguf. Returns transformers' model, which is in `folder`/hf."""
    model = save_vision_model(folder / "hf", tokenizer=trained_bpe)
    write_values(folder / "model.gguf", *gguf_contents(folder / "hf"))
    write_values(folder / "mmproj.gguf", *mmproj_contents(model))
    return model


def _randomize(key, tensor, model_type):
    if key.endswith(("_min", "_max")):  # tight enough to matter; some are equal, as in real models
        size = 1.5 if "input" in key and "v_proj" not in key else 1 + torch.rand(()).item()
        tensor.fill_(size if key.endswith("max") else -size)
    elif key.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
        tensor.uniform_(0.6, 1.4)
    else:
        is_gain = tensor.dim() == 1 and key.endswith("weight")
        tensor.normal_(mean=float(is_gain) - 3 * key.endswith("A_log"), std=0.15)
    if model_type.startswith("gemma4") and key.endswith("q_norm.weight"):
        tensor *= 0.3  # its scores are not divided by the root of the head's size


def picture(width, height, seed=0):
    """Blotches of colour, with noise."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    noise = random.integers(0, 56, (height, width, 3), np.uint8)
    return Image.fromarray(np.minimum(coarse, 199) + noise)


def user_with(*parts):
    """A chat of one message, from strings and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def prepared(folder, name, images, **settings):
    """By transformers' processors: the model's inputs, and the text for each picture.

    Most whole processors need torchvision, so only their way to write a picture is called.
    """
    kind = VISION_CASES[name][1]
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | settings
    if kind is _UNIFIED:  # its own processor joins the same small patches into these
        settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    processor, (row, start, end) = kind.processor(**settings), kind.tokens[:3]
    more = {"return_row_col_info": True} if kind is _SMOL else {}
    inputs = dict(processor([images] if more else images, return_tensors="pt", **more))
    own = SimpleNamespace(
        image_processor=processor, image_token=row, boi_token=start, eoi_token=end
    )
    own.fake_image_token, own.global_image_tag, own.image_seq_len = start, end, 4
    if kind is _GEMMA3:
        names = {"image_token": row, "boi_token": start, "eoi_token": end}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        own = transformers.Gemma3Processor(processor, tokenizer, image_seq_length=49)
    whole = {"<image>": "Idefics3", "<image_soft_token>": "Gemma3", "<|image_pad|>": "Qwen3VL"}
    write = getattr(transformers, f"{whole.get(row, 'Gemma4')}Processor").replace_image_token
    texts = [write(own, inputs, number) for number in range(len(images))]
    for key in "rows", "cols", "num_crops", "num_soft_tokens_per_image":
        inputs.pop(key, None)
    return inputs, [start + text + end for text in texts] if kind is _QWEN else texts


def expected_logits(model, folder, name, chat, continuation, **settings):
    """The prompt's ids, and the logits for each token of the continuation and after it."""
    kind, tokenizer = VISION_CASES[name][1], transformers.TokenizersBackend.from_pretrained(folder)
    images = [part["image"] for message in chat for part in message["content"] if "image" in part]
    inputs, texts = prepared(folder, name, images, **settings)
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    first, *rest = prompt.split(kind.marker)
    prompt = first + "".join(text + after for text, after in zip(texts, rest, strict=True))
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    whole = torch.tensor([ids + list(continuation)])
    is_row = (whole == tokenizer.convert_tokens_to_ids(kind.tokens[0])).long()
    if kind is not _SMOL:
        inputs["token_type_ids" if kind is _GEMMA3 else "mm_token_type_ids"] = is_row
    if kind is _UNIFIED:  # as `generate` masks it. A bare call lets the full layers see ahead too
        embeddings = model.get_input_embeddings()(whole)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, mm_token_type_ids=is_row
        )
    with torch.no_grad():
        return ids, model(whole, **inputs).logits[0, len(ids) - 1 :].double().numpy()


def scored_logits(model, chat, continuation):
    """Forerun's log probabilities of all tokens, for each token of the continuation."""
    scores = model.score(chat, list(continuation), logprobs=model.info.vocabulary)
    return np.array([[value for _, value in sorted(score.top)] for score in scores])


def encoded(source, image, **options):
    """The rows that Forerun's encoder gives the language model."""
    options = resolve_options({"threads": 1, **options})
    with ModelFiles() as files:
        checkpoint, _ = open_model(locate(str(source), progress=False), options, files)
        network = equipped(checkpoint, None, options, files).network
        vision, runner = open_backends([network], options, None)[0].vision
    return vision.encode(runner, image)


def expected_rows(model, folder, name, image):
    inputs, _ = prepared(folder, name, [image])
    with torch.no_grad():
        features = model.model.get_image_features(**inputs, return_dict=True)
    parts = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
    return np.hstack([torch.cat(list(part)).reshape(-1, 96) for part in parts])


def relative_error(expected, actual):
    assert expected.shape == actual.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
