"""Tiny embedding models and rerankers, made and saved by transformers."""

import io
import json
import string

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.oracle import PROSE
from support.tiny import CHATML, edit_json, random_model, save_tokenizer
from support.trained_tokenizers import trained_sentencepiece

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = PROSE.split()
TEXTS = ["A", "What is it?", "Café, 42!", " ".join(WORDS[:9]), " ".join(WORDS[9:30])]
QUERY = "Where is the sea?"
# As the model card of Qwen3-Reranker has it.
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
SIZES = {
    "vocab_size": 448,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 200,
}
# The keys that the hub's nomic-embed-text has for its makers' own code.
NOMIC_KEYS = {
    "activation_function": "swiglu",
    "causal": False,
    "layer_norm_epsilon": 1e-12,
    "max_trained_positions": 2048,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "n_embd": 72,
    "n_head": 6,
    "n_inner": 100,
    "n_layer": 2,
    "n_positions": 8192,
    "pad_vocab_size_multiple": 64,
    "prenorm": False,
    "qkv_proj_bias": False,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": None,
}


def cosines(one, other):
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    assert one.shape == other.shape
    return (one * other).sum(-1) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)


def assert_same_vectors(ours, expected, tolerance=3e-3):
    """In length as well as in direction."""
    assert ours.shape == expected.shape
    errors = np.linalg.norm(ours - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


def sentence_transformer(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", **options)


def cross_encoder_scores(folder, query, documents, **options):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity(), **options)
    return model.predict([(query, document) for document in documents], batch_size=1)


def word_pieces(folder, lower_case=True):
    letters = (
        string.ascii_lowercase + string.digits + "é" + string.ascii_uppercase * (not lower_case)
    )
    words = sorted({word for word in WORDS[:80] if word.isalpha() and word.islower()})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
    pieces = [*dict.fromkeys([*pieces, *(f"##{letter}" for letter in letters), *words])]
    ids = {piece: id for id, piece in enumerate(pieces)}
    transformers.BertTokenizer(ids, do_lower_case=lower_case).save_pretrained(folder)
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in pieces), encoding="utf-8")


def unigram_pieces(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


def roberta_pieces(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    ids = {token: id for id, token in enumerate([*tokens, "<mask>"])}
    transformers.RobertaTokenizer(ids, [("t", "h")]).save_pretrained(folder)


def qwen_pieces(folder, *, ends=False):
    """With tokens for yes and no. An embedding model's puts an end token after each text."""
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*markers, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    if ends:
        end = [(markers[0], 0)]
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, end)
    save_tokenizer(
        folder, tokenizer, eos_token=markers[2], pad_token=markers[0], chat_template=CHATML
    )


def gemma_pieces(folder):
    trained_sentencepiece(folder, prefix=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
    ends = {"add_bos_token": True, "add_eos_token": True}
    transformers.GemmaTokenizer.from_pretrained(folder, **names, **ends).save_pretrained(folder)


def random_encoder(model_type, head=transformers.AutoModel, **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | overrides)
    model = head.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(mean=float(is_gain), std=0.15)
    return model.eval()


def write_modules(folder, pooling, dense=(), normalize=True, **whole):
    """In the layout of sentence-transformers 2. `dense` has (inputs, outputs, bias, activation)."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    configs = {"1_Pooling": {"word_embedding_dimension": 72, **pooling}}
    for inputs, outputs, bias, activation in dense:
        modules.append(("Dense", place := f"{len(modules)}_Dense"))
        sizes = {"in_features": inputs, "out_features": outputs, "bias": bias}
        configs[place] = sizes | {"activation_function": f"torch.nn.modules.{activation}"}
        (folder / place).mkdir(exist_ok=True)
        linear = torch.nn.Linear(inputs, outputs, bias).state_dict(prefix="linear.")
        save_file(dict(linear), folder / place / "model.safetensors")
    modules += [("Normalize", f"{len(modules)}_Normalize")] * normalize
    for place, config in configs.items():
        (folder / place).mkdir(exist_ok=True)
        (folder / place / "config.json").write_text(json.dumps(config))
    listed = [
        {"idx": n, "name": str(n), "path": place, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, place) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 190}')
    (folder / "config_sentence_transformers.json").write_text(json.dumps(whole))
    return folder


def pooled_by(*modes, **more):
    known = ("cls_token", "mean_tokens", "lasttoken", *modes)
    return {f"pooling_mode_{mode}": mode in modes for mode in known} | more


def _saved(folder, model, pieces):
    model.save_pretrained(folder)
    pieces(folder)
    return folder


def bert(folder):
    return write_modules(
        _saved(folder, random_encoder("bert"), word_pieces), pooled_by("cls_token")
    )


def xlm_roberta(folder):
    model = random_encoder("xlm-roberta", type_vocab_size=1, layer_norm_eps=1e-5)
    return write_modules(_saved(folder, model, unigram_pieces), pooled_by("cls_token"))


def roberta(folder):
    model = random_encoder("roberta", type_vocab_size=1)
    return write_modules(_saved(folder, model, roberta_pieces), pooled_by("mean_tokens"))


def nomic(folder):
    _saved(folder, random_encoder("nomic_bert", max_position_embeddings=2048), word_pieces)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | NOMIC_KEYS))
    return write_modules(folder, pooled_by("mean_tokens"))


def embedding_gemma(folder):
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "query_pre_attn_scalar": 16}
    windows = {"sliding_window": 12, "use_bidirectional_attention": True, "num_hidden_layers": 6}
    _saved(folder, random_encoder("gemma3_text", **sizes, **windows), gemma_pieces)
    edit_json(folder / "config.json", sliding_window=12)  # some versions save it halved
    dense = [(72, 130, False, "linear.Identity"), (130, 72, False, "linear.Identity")]
    prompts = {"query": "task: search result | query: ", "document": "title: none | text: "}
    return write_modules(folder, pooled_by("mean_tokens"), dense, prompts=prompts)


def qwen3_embedding(folder, tied=True):
    """Saved without its head or the prefix of its names, as the hub's are."""
    random_qwen3(tie_word_embeddings=tied).model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    qwen_pieces(folder, ends=True)
    prompts = {"query": "Instruct: Find the passages that answer this well\nQuery:", "document": ""}
    return write_modules(folder, pooled_by("lasttoken"), prompts=prompts)


def random_qwen3(**overrides):
    return random_model(model_type="qwen3", vocab_size=262, head_dim=16, **overrides)


def qwen3_reranker(folder, tied=True):
    """The folder's name is the only sign of what it is."""
    return _saved(folder, random_qwen3(tie_word_embeddings=tied), qwen_pieces)


def qwen3_scores(folder, query, documents):
    """As the model card computes them, before its softmax."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = (tokenizer(QWEN3_PROMPT.format(query, d), return_tensors="pt") for d in documents)
    with torch.no_grad():
        rows = [model(prompt.input_ids).logits[0, -1] for prompt in prompts]
    return np.array([row[yes] - row[no] for row in rows])


def cross_encoder(folder, model_type, labels=1):
    types = {"type_vocab_size": 1} if "roberta" in model_type else {}
    head = transformers.AutoModelForSequenceClassification
    model = random_encoder(model_type, head, num_labels=labels, **types)
    pieces = {"xlm-roberta": unigram_pieces, "roberta": roberta_pieces}.get(model_type, word_pieces)
    return _saved(folder, model, pieces)


EMBEDDERS = {
    make.__name__: make
    for make in (bert, xlm_roberta, roberta, nomic, embedding_gemma, qwen3_embedding)
}
