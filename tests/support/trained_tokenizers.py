"""Small tokenizers with real merges, trained on a paragraph."""

import io
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from support.oracle import PROSE
from support.tiny import CHATML, save_tokenizer

SIZE = 400


def trained_bpe(folder, pre_tokenizer=None, normalizer=None, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE, *awkward_texts(20)], trainer)
    return save_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


def trained_sentencepiece(folder, prefix=True):
    """Writes tokenizer.model with the settings of Llama 2's, and returns its processor."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def awkward_texts(count):
    pieces = [*PROSE.split()[:60], *" " * 25, "   ", " " * 17, "\n", "\n\n", "\r\n", "\t", "/"]
    pieces += ["1", "23", "4567", "'s", "'LL", "CamelCase", "é", "你好", "😀", "...", "====", "_"]
    choose = random.Random(0)
    return ["".join(choose.choices(pieces, k=choose.randint(1, 25))) for _ in range(count)]
