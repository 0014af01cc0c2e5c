"""From Anthropic's messages and content blocks to OpenAI-style messages."""

import re
from collections.abc import Iterator

from forerun._server.anthropic.schemas import AnthropicChat
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.notes import Notes
from forerun._server.pictures import content_of, picture_at, picture_in
from forerun._server.thoughts import unpacked_thought
from forerun._text.messages import joined

# Claude Code starts its system text with this line. It differs in each request, so nothing after
# it would ever be found in the cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")
_ERROR_START = re.compile(r"\s*(error|<tool_use_error>)", re.IGNORECASE)
_MEDIA = {
    "document": "files",
    "container_upload": "files",
    "audio": "sounds",
}
_NEEDS = {
    "text": "a string text",
    "thinking": "a string thinking",
    "tool_use": "id, name and an object input",
    "tool_result": "tool_use_id",
    "tool_reference": "tool_name",
    "search_result": "source, title and content",
    "image": 'a source like {"type": "base64", "media_type": "image/png", "data": ...}',
    "image_url": 'the type "image" here',
}
_FIELDS = {
    kind: {"type", "cache_control", *names.split()}
    for kind, names in {
        "text": "text citations parsed_output",
        "thinking": "thinking signature",
        "tool_use": "id name input caller",
        "tool_result": "tool_use_id content is_error status",
        "image": "source transformations",
        "tool_reference": "tool_name",
        "search_result": "source title content citations",
        "document": "source title context citations",
        "compaction": "content encrypted_content signature",
        "tool_addition": "tool",
        "tool_removal": "tool",
    }.items()
}
_PLACES = {"thinking": "an assistant's", "tool_use": "an assistant's", "tool_result": "a user's"}
_OF_MESSAGES = {"type", "cache_control", "role", "content"}
_OF_SYSTEM_MESSAGES = {*_OF_MESSAGES, "clear_at", "output_config"}

Blocks = Iterator[tuple[str, Object]]  # each with its path in the body
Pieces = list[str | Object]  # texts and picture parts


class Chat:
    """A request's `messages`, and what its system messages change besides the text."""

    def __init__(self, body: AnthropicChat, notes: Notes) -> None:
        self.messages: list[Object] = []
        self.effort: str | None = None
        self.tool_changes: list[tuple[str, Object]] = []  # blocks, with their paths
        self.is_claude_codes = False
        self._notes = notes
        self._add_system(body.system or "")
        roles = [message["role"] for message in body.messages]
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
        for at, message in enumerate(body.messages):
            path = f"messages[{at}].content"
            if "content" not in message and message["role"] != "system":
                raise ApiError(f"{path} is required")
            known = _OF_SYSTEM_MESSAGES if message["role"] == "system" else _OF_MESSAGES
            notes.add_unknown(message, known, "a message")
            blocks = self._blocks(message.get("content", ""), path)
            if message["role"] == "user":
                self._add_user(blocks)
            elif message["role"] == "assistant":
                self._add_assistant(blocks)
            else:
                clear_at, config = message.get("clear_at"), message.get("output_config") or {}
                if clear_at not in (None, "never", "next_user_message"):
                    notes.add('clear_at has no effect unless it is "next_user_message"')
                notes.add_unknown(config, {"effort"}, "a message's output_config")
                self._add_late_system(blocks, clear_at == "next_user_message" and at < last_user)
                self.effort = config.get("effort") or self.effort

    def _add_system(self, content: str | list[Object]) -> None:
        texts = []
        for path, block in self._blocks(content, "system"):
            text = self._text(block, path)
            if billing := _BILLING_LINE.match(text):
                self._notes.add("the x-anthropic-billing-header line is left out of the prompt")
                text, self.is_claude_codes = text[billing.end() :], True
            texts.append(text)
        if text := "".join(texts):
            self.messages.append({"role": "system", "content": text})

    def _add_late_system(self, blocks: Blocks, is_cleared: bool) -> None:
        """It stays in its place: at the top, each new one would change the whole prompt."""
        texts = []
        for path, block in blocks:
            if block["type"] in ("tool_addition", "tool_removal"):
                self.tool_changes.append((path, block))
            else:
                texts.append(self._text(block, path))
        if (text := "".join(texts)) and not is_cleared:
            self.messages.append({"role": "system", "content": text})

    def _add_user(self, blocks: Blocks) -> None:
        """Results come first, since templates want them right after their calls."""
        pieces, results = Pieces(), []
        for path, block in blocks:
            if block["type"] == "tool_result":
                results.append(self._result(block, path))
            else:
                pieces += self._pieces(block, path)
        self.messages += results
        if (content := content_of(pieces)) or not results:
            self.messages.append({"role": "user", "content": content})

    def _result(self, block: Object, path: str) -> Object:
        if not isinstance(id := block.get("tool_use_id"), str):
            raise _incomplete(block, path)
        pieces = self._all_pieces(block.get("content") or "", f"{path}.content")
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        has_failed = block.get("is_error") or block.get("status") == "failed"
        if has_failed and not _ERROR_START.match(text):  # no template has another way to say so
            pieces.insert(0, "Error: ")
        return {"role": "tool", "content": content_of(pieces), "tool_call_id": id}

    def _add_assistant(self, blocks: Blocks) -> None:
        texts, thoughts, calls = [], [], []
        for path, block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought or self._hidden_thought(block.get("signature")))
                case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(given)}:
                    function = {"name": name, "arguments": given}
                    calls.append({"id": id, "type": "function", "function": function})
                case {"type": "thinking" | "tool_use"}:
                    raise _incomplete(block, path)
                case _:
                    texts.append(self._text(block, path))
        # Some clients send each block of one answer as a message of its own.
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or (
            last["content"] and not calls and "tool_calls" not in last
        ):
            self.messages.append(last := {"role": "assistant", "content": ""})
        last["content"] += "".join(texts)
        if any(thoughts):
            last["reasoning_content"] = joined(last.get("reasoning_content", ""), *thoughts)
        if calls:
            last.setdefault("tool_calls", []).extend(calls)

    def _hidden_thought(self, signature: object) -> str:
        if (thought := unpacked_thought(signature)) is None and signature:
            self._notes.add("a thought that another server hid cannot be read, and is left out")
        return thought or ""

    def _blocks(self, content: object, path: str) -> Blocks:
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ApiError(f"{path} must be a string or a list of blocks")
        for at, block in enumerate(content):
            if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
                raise ApiError(f'{path}[{at}] must be a block like {{"type": "text", "text": ...}}')
            if kind in _FIELDS:
                self._notes.add_unknown(block, _FIELDS[kind], f"a {kind} block")
            if block.get("citations") == {"enabled": True}:
                self._notes.add("citations have no effect: an answer cites nothing")
            yield f"{path}[{at}]", block

    def _all_pieces(self, content: object, path: str) -> Pieces:
        return [p for at, block in self._blocks(content, path) for p in self._pieces(block, at)]

    def _text(self, block: Object, path: str) -> str:
        if not isinstance(text := content_of(self._pieces(block, path)), str):
            raise ApiError(f"{path}: a picture belongs in a user's message or a tool_result")
        return text

    def _pieces(self, block: Object, path: str) -> Pieces:
        """What the model reads of a block that is no thought, call or result."""
        kind = block["type"]
        match block:
            case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                return [text]
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                if block.get("transformations"):
                    self._notes.add("transformations have no effect: a picture is scaled to fit")
                return [picture_in(data)]
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return [picture_at(url)]
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [f"{name}\n"]
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _headed([text], block.get("title"), block.get("context"))
            case {"type": "document", "source": {"type": "content", "content": content}}:
                pieces = self._all_pieces(content, f"{path}.source.content")
                return _headed(pieces, block.get("title"), block.get("context"))
            case {"type": "search_result", "content": content}:
                pieces = self._all_pieces(content, f"{path}.content")
                return _headed(pieces, block.get("title"), block.get("source"))
        if kind in _MEDIA:
            raise ApiError(f"{path}: {_MEDIA[kind]} are not supported; send text or pictures")
        if kind in _PLACES:
            raise ApiError(f"{path}: a {kind} block belongs in {_PLACES[kind]} message")
        if kind in _NEEDS:
            raise _incomplete(block, path)
        self._notes.add(f"blocks of the type {kind[:60]!r} are left out of the prompt")
        return []


def _headed(pieces: Pieces, *headings: object) -> Pieces:
    """A document is a paragraph of its own."""
    lines = [heading for heading in headings if isinstance(heading, str)]
    head = joined(*lines, gap="\n")
    return [head, "\n" * bool(head and any(pieces)), *pieces, "\n\n"]


def _incomplete(block: Object, path: str) -> ApiError:
    kind = block["type"]
    return ApiError(f"{path}: {'an' if kind[0] == 'i' else 'a'} {kind} block needs {_NEEDS[kind]}")
