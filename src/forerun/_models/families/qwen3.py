"""Qwen3: a Qwen2 with a norm on each query and key head, in place of the biases."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families import RerankerForm, qwen2
from forerun._models.family import Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig


def read_hf(config: Config) -> ModelConfig:
    attention = hf_keys.attention(config, hf_keys.rope(config), bias=config.flag("attention_bias"))
    return qwen2.read_with(config, replace(attention, qk_norm=True))


def read_gguf(header: GgufHeader) -> ModelConfig:
    attention = gguf_keys.attention(header, gguf_keys.rope(header))
    return gguf_keys.dense_model(header, replace(attention, qk_norm=True), gguf_keys.mlp(header))


FAMILY = Family(
    "qwen3",
    HfForm(
        model_types=("qwen3",),
        read=read_hf,
        defaults={**qwen2.FAMILY.hf.defaults, "head_dim": 128},
    ),
    GgufForm(architecture="qwen3", read=read_gguf, features={"untied_head", "head_dim"}),
)

# The words are the makers' own: the model was trained on them.
RERANKER = RerankerForm(
    name=r"qwen3[-_ .]?(\d[\d.]*b[-_ .])?reranker",
    template=(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    ),
    answers=("yes", "no"),
)
