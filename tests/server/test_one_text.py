"""One seed gives one text: in Python, and through every protocol's official package."""

import anthropic
import ollama
import pytest
from support.server import serving

SYSTEM, MOST = "Answer briefly.", 24
CHAT = [
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": "Invent a name for another."},
]
WHOLE = [{"role": "system", "content": SYSTEM}, *CHAT]


@pytest.fixture(scope="module")
def site(smollm2):
    with serving(smollm2) as site:
        yield site


def chat_completions(site, stream, settings):
    answer = site.chat(WHOLE, max_tokens=MOST, stream=stream, extra_body=settings)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def responses(site, stream, settings):
    fields = {"instructions": SYSTEM, "input": CHAT, "max_output_tokens": MOST}
    answer = site.openai.responses.create(model="a", stream=stream, extra_body=settings, **fields)
    if stream:
        return "".join(e.delta for e in answer if e.type == "response.output_text.delta")
    return answer.output_text


def messages(site, stream, settings):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    fields = {"model": "a", "system": SYSTEM, "messages": CHAT, "max_tokens": MOST}
    with anthropic.Anthropic(base_url=site.url, api_key="none", http_client=direct) as client:
        if not stream:
            return client.messages.create(extra_body=settings, **fields).content[0].text
        with client.messages.stream(extra_body=settings, **fields) as answer:
            return "".join(answer.text_stream)


def ollama_chat(site, stream, settings):
    with ollama.Client(site.url, trust_env=False) as client:
        answer = client.chat("a", WHOLE, stream=stream, options=settings | {"num_predict": MOST})
        return "".join(part.message.content for part in (answer if stream else [answer]))


def test_every_protocol_gives_the_text_that_python_does(site, smollm2):
    texts = set()
    for seed in (1, 2):
        settings = {"seed": seed, "temperature": 1.0, "top_k": 50}
        texts.add(text := smollm2.generate(WHOLE, max_tokens=MOST, **settings).text)
        for ask in (chat_completions, responses, messages, ollama_chat):
            assert ask(site, False, settings) == ask(site, True, settings) == text, ask.__name__
    assert len(texts) == 2
