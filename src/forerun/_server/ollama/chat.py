"""/api/chat"""

from forerun._server.ollama.answers import PreparedAnswer
from forerun._server.ollama.lines import as_message
from forerun._server.ollama.messages import chat_of, notes_on_fields, tool_of
from forerun._server.ollama.options import settings_of
from forerun._server.ollama.schemas import OllamaChatRequest
from forerun._server.served import ServedModel


class PreparedChat(PreparedAnswer):
    def __init__(self, model: ServedModel, body: OllamaChatRequest, called: float) -> None:
        super().__init__(model, body, called, as_message)
        if not body.messages:
            return
        if len(body.messages) > (room := model.runtime.room).messages:  # before any work for each
            raise room.chat_refusal(room.messages, "messages")
        chat = chat_of(body.messages)
        self.notes += notes_on_fields(body.messages)
        # Ollama's chat has no such field. Open WebUI sends it, with or without a system message.
        if body.system and chat[0]["role"] not in ("system", "developer"):
            chat.insert(0, {"content": body.system, "role": "system"})
        elif body.system and body.system not in chat[0]["content"]:
            self.notes.append("system has no effect: the chat starts with a system message")
        goes_on = body.continue_final_message
        if goes_on is None:
            goes_on = chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]
        given = settings_of(model, body) | {
            "tools": None if body.tools is None else list(map(tool_of, body.tools)),
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "continue_final_message": goes_on,
        }
        self.generate(model.prompt(chat), model.settings(given, chat))
