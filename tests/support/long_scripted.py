"""A scripted model for long prompts, whose template keeps the thoughts of earlier answers."""

import contextlib

import forerun
from support.scripted import _FORMATS, HERMES, _follow
from support.server import serving
from support.tiny import byte_tokenizer, random_model, save_model, save_tokenizer

KEEPS_THOUGHTS = HERMES.replace(
    "{{ m.role }}\n",
    "{{ m.role }}\n{% if m.reasoning_content %}"
    "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}",
)


def long_scripted_model(folder, answer, context):
    """Like `scripted_model` with Hermes calls. With one layer, prefill needs no attention."""
    tokenizer = byte_tokenizer(folder)
    tokenizer.add_tokens(_FORMATS["hermes"][1])
    save_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=KEEPS_THOUGHTS)
    weights = random_model(
        vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=context, num_hidden_layers=1
    )
    model = forerun.load(save_model(folder, weights), threads=1, context=context)
    _follow(model, answer)
    return model


@contextlib.contextmanager
def scripted_site(folder, context=8192):
    """A server whose model says `site.script`, or calls it. `site.prompts` is what it has read."""

    def answer(prompt):
        site.prompts.append(prompt)
        return site.script(prompt) if callable(site.script) else site.script

    with long_scripted_model(folder, answer, context) as model, serving(model) as site:
        site.script, site.prompts = "Hi.", []
        yield site
