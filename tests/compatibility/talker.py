"""A real model that thinks and then answers, with the same words whatever it is asked."""

from support.tiny import byte_tokenizer, chain_model

THOUGHT, ANSWER = "Hmm… 考え中", "Grüße, 世界 😀"


def write_talker(folder):
    tokenizer, words = byte_tokenizer(folder), ["<think>", THOUGHT, "</think>", ANSWER]
    tokenizer.add_tokens(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = [*tokenizer.encode("\n").ids, *map(tokenizer.token_to_id, words)]
    return chain_model(folder, ids, tokenizer.get_vocab_size())
