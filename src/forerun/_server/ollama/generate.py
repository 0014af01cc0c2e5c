"""/api/generate"""

from forerun._events import End, Event
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.ollama.answers import PreparedAnswer
from forerun._server.ollama.context import chat_in, context_of
from forerun._server.ollama.lines import as_response
from forerun._server.ollama.messages import with_pictures
from forerun._server.ollama.options import settings_of
from forerun._server.ollama.schemas import OllamaGenerateRequest
from forerun._server.served import ServedModel


class PreparedGeneration(PreparedAnswer):
    def __init__(self, model: ServedModel, body: OllamaGenerateRequest, called: float) -> None:
        super().__init__(model, body, called, as_response)
        self._context: list[int] | None = None  # up to the answer; None for a raw prompt
        self._text, self._thought = list[str](), list[str]()
        if body.is_empty:
            return
        given = settings_of(model, body)
        if body.raw or body.suffix:
            if body.system or body.context:
                self.notes.append("system and context have no effect beside suffix")
            self._complete(body.prompt or "", given | {"suffix": body.suffix or None})
            return
        chat = chat_in(model.runtime, body.context or [])
        if body.system:
            chat = [{"role": "system", "content": body.system}, *_without_system(chat)]
        asked = {"role": "user", "content": with_pictures(body.prompt or "", body.images)}
        shown = [*chat, asked]
        chat.append({"role": "user", "content": body.prompt or ""})
        if body.images:
            self.notes.append("context keeps no pictures; to ask about one again, use /api/chat")
        if model.runtime.vocabulary.templates or body.images:
            self.generate(model.prompt(shown), model.settings(given, chat))
        elif model.with_system(chat)[0]["role"] == "system":
            raise ApiError("the model has no chat template for a system text; put it in the prompt")
        else:
            self.notes.append("the model has no chat template, so the prompt is taken raw")
            self._complete("".join(message["content"] for message in chat), given)
        self._context = context_of(model.runtime, chat)

    def said(self, events: list[Event]) -> Object:
        said = super().said(events)
        self._text.append(said.get("content", ""))
        self._thought.append(said.get("thinking", ""))
        return said

    def ending(self, end: End) -> Object:
        if self._context is None:
            return super().ending(end)
        text, thought = "".join(self._text), "".join(self._thought)
        answer = {"role": "assistant", "content": text, "reasoning_content": thought}
        context = self._context + context_of(self.model.runtime, [answer])
        return {"context": context} | super().ending(end)

    def _complete(self, prompt: str, given: Object) -> None:
        # Clients send `think` with every request.
        if given.pop("reasoning_effort") not in (None, "none"):
            self.notes.append("think has no effect on a raw prompt")
        self.generate(prompt, self.model.settings(given, None))


def _without_system(chat: list[Object]) -> list[Object]:
    return [message for message in chat if message["role"] != "system"]
