"""The protocols that the server speaks. No other module of the transport imports one."""

from forerun._server import anthropic, llama_cpp, ollama, openai, responses

DIALECTS = [openai.DIALECT, responses.DIALECT, anthropic.DIALECT, ollama.DIALECT, llama_cpp.DIALECT]
