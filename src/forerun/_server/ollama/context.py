"""The `context` of /api/generate: a chat, as the list of numbers that a client hands back.

Ollama gives the rendered prompt's tokens. Those could not be rendered again, so the next turn would
repeat the system text, and would not know that its answer starts with a thought. Here each text's
tokens follow a mark that says what the text is.
"""

from collections.abc import Sequence

from forerun._api.runtime import Runtime
from forerun._server.errors import ApiError
from forerun._server.fields import Object

# The marks are beyond any vocabulary, and fit a client's 32-bit integers.
_ROLES = {2_000_000_000: "system", 2_000_000_001: "user", 2_000_000_002: "assistant"}
_THOUGHT = 2_000_000_003  # of the message before it
_MARKS = {role: mark for mark, role in _ROLES.items()}


def context_of(runtime: Runtime, chat: Sequence[Object]) -> list[int]:
    encode, context = runtime.vocabulary.encode_continuation, list[int]()
    for message in chat:
        context += [_MARKS[message["role"]], *encode(message["content"])]
        if thought := message.get("reasoning_content"):
            context += [_THOUGHT, *encode(thought)]
    return context


def chat_in(runtime: Runtime, context: list[int]) -> list[Object]:
    chat: list[Object] = []
    texts: list[tuple[Object, str, bytearray]] = []  # each with its message, and its key there
    for number in context:
        if number in _ROLES:
            chat.append({"role": _ROLES[number]})
            texts.append((chat[-1], "content", bytearray()))
        elif chat and number == _THOUGHT:
            texts.append((chat[-1], "reasoning_content", bytearray()))
        elif chat and 0 <= number < runtime.info.vocabulary:
            texts[-1][2].extend(runtime.vocabulary.token_bytes(number))
        else:
            raise ApiError(
                "context is not one that Forerun gave for this model; send an answer's context "
                "back unchanged, or leave it out to start again"
            )
    for message, key, text in texts:
        message[key] = text.decode(errors="replace")
    return chat
