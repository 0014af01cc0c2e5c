"""A scripted model with Qwen's marks for filling in the middle."""

from tokenizers import AddedToken

import forerun
from support import scripted
from support.tiny import byte_tokenizer, random_model, save_model, save_tokenizer

QWEN_MARKS = [
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
]


def infill_folder(folder, new_weights=random_model):
    """As in Qwen's own files, the marks are added tokens that are not special."""
    tokenizer = byte_tokenizer(folder)
    tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in QWEN_MARKS])
    save_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template="{{ messages }}")
    return save_model(folder, new_weights(vocab_size=tokenizer.get_vocab_size()))


def infill_model(folder):
    """Says `model.script`, and keeps the text of each prompt in `model.prompts`."""
    model = forerun.load(infill_folder(folder), threads=1)
    model.script, model.prompts = "", []
    scripted._follow(model, lambda prompt: model.prompts.append(prompt) or model.script)
    return model
