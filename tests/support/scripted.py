"""A model that says what it is told to, through the real engine and the real sampler."""

import contextlib
import dataclasses

from tokenizers import AddedToken

import forerun
from support.engine import loop_of
from support.tiny import CHATML, END_TURN, byte_tokenizer, random_model, save_model, save_tokenizer

# Small templates that lay out tools, calls and results as those of Qwen and Llama 3.1 do.
HERMES = (
    "{% if tools %}<|im_start|>system\n<tools>{% for t in tools %}{{ t | tojson }}{% endfor %}"
    "</tools> Call them within <tool_call></tool_call>.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{% if m.role == 'tool' %}user\n"
    "<tool_response>\n{{ m.content }}\n</tool_response>{% else %}{{ m.role }}\n{{ m.content }}"
    "{% endif %}{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is true %}<think>\n"
    "{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
LLAMA3 = (
    "{% if tools %}<|im_start|>system\nEnvironment: ipython\n"
    "{% for t in tools %}{{ t | tojson }}{% endfor %}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n"
    "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}"
    "{{ raise_exception('one call at a time') }}{% endif %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _template(call, between="", opening="", closing="", thought=""):
    """Lists tools and results as HERMES does. `call` writes the function `f`."""
    start, end = HERMES.index("{% for c in"), HERMES.index("<|im_end|>\n{% endfor %}")
    calls = (
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}{closing}{{% endif %}}"
    )
    listing = HERMES[:start].replace(" Call them within <tool_call></tool_call>.", "")
    return (
        f"{listing}{calls}{HERMES[end : HERMES.index('{% if enable_thinking')]}{{% endif %}}"
        f"{{% if show_thought_marks %}}{thought}{{% endif %}}"
    )


def _special(*tags):
    return [AddedToken(tag, special=True) for tag in tags]


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_EACH = "{% for k, v in f.arguments.items() %}"
_COMMA = "{% if not loop.last %},{% endif %}{% endfor %}"
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_HARMONY_WORDS = ["start", "end", "channel", "message", "constrain", "call", "return"]
_FORMATS = {
    None: (CHATML, []),
    "hermes": (HERMES, [AddedToken(tag, normalized=False) for tag in _TAGS]),
    "llama3": (LLAMA3, [AddedToken("<|python_tag|>", special=True)]),
    "xml": (
        _template(
            f"<tool_call>\n<function={{{{ f.name }}}}>\n{_EACH}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            thought="<think></think>",
        ),
        [AddedToken(tag, normalized=False) for tag in _TAGS],
    ),
    "gemma4": (
        _template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + _EACH
            + '{{ k }}:{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v }}{% endif %}'
            + f"{_COMMA}}}<tool_call|>",
            thought="<|channel>thought<channel|>",
        ),
        _special("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "harmony": (
        _template(
            " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            "{{ f.arguments | tojson }}<|call|>"
        ).replace("assistant\n{% endif %}", "assistant{% endif %}"),
        _special(*(f"<|{word}|>" for word in _HARMONY_WORDS)),
    ),
    "mistral list": (
        _template(_OBJECT, ", ", "[TOOL_CALLS][", "]"),
        _special("[TOOL_CALLS]"),
    ),
    "mistral args": (
        _template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", thought="[THINK][/THINK]"
        ),
        _special("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    ),
    "python": (
        _template(
            f"{{{{ f.name }}}}({_EACH}{{{{ k }}}}={{{{ v | tojson }}}}{_COMMA})",
            ", ",
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
        ),
        _special("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "granite3": (
        _template(_OBJECT, ", ", "<|tool_call|>[", "]", "<think></think><response></response>"),
        _special("<|tool_call|>"),
    ),
}


def scripted_model(folder, answer, call_format=None, **options):
    """Says `answer` and ends. `answer` may be a function of the prompt's text.

    A token is a byte or a tag. `call_format` picks the chat template; with None it knows nothing
    of tools. Where a constraint forbids the script, the model's random weights choose instead.
    """
    template, tags = _FORMATS[call_format]
    tokenizer = byte_tokenizer(folder, template)
    tokenizer.add_tokens(tags)
    save_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=template)
    weights = random_model(vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=8192)
    model = forerun.load(save_model(folder, weights), **{"threads": 1} | options)
    _follow(model, answer if callable(answer) else lambda prompt: answer)
    return model


def _follow(model, answer_to):
    """Narrows the mask of every sampled row to the script's token for that position."""
    backend, tokenizer = loop_of(model)._backend, model.tokenizer
    new_sampler, submit = backend.new_sampler, backend.submit
    size = 4 * -(-model.info.vocabulary // 32)
    texts = {}  # by sampler: the prompt, then the script

    def remember(sampling, prompt):
        sampler = new_sampler(sampling, prompt)
        script = tokenizer.encode(answer_to(tokenizer.decode(prompt)), add_special_tokens=False)
        texts[id(sampler)] = [*prompt, *script]
        return sampler

    def narrowed(span):
        if span.sample is None:
            return span
        text, positions = texts[id(span.sample.sampler)], [span.start + len(span.tokens)]
        for parent in span.draft.parents[: span.draft.guesses] if span.draft else []:
            positions.append(positions[parent + 1] + 1)
        masks, own = b"", span.sample.masks
        for row, position in enumerate(positions):
            wanted = 1 << (text[position] if position < len(text) else END_TURN)
            given = own[row * size :][:size] if own else b"\xff" * size
            allowed = int.from_bytes(given, "little")
            masks += (wanted & allowed or allowed).to_bytes(size, "little")
        return dataclasses.replace(span, want=dataclasses.replace(span.sample, masks=masks))

    backend.new_sampler = remember
    backend.submit = lambda spans: submit([narrowed(span) for span in spans])


@contextlib.contextmanager
def scripted_models(new_folder):
    """Gives saying(call_format, text), which returns a model that says the text."""
    script, models = [""], {}

    def saying(call_format, text):
        if call_format not in models:
            models[call_format] = scripted_model(new_folder(), lambda _: script[0], call_format)
        script[0] = text
        return models[call_format]

    try:
        yield saying
    finally:
        for model in models.values():
            model.close()
