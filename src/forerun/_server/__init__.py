"""The OpenAI-compatible server and the chat page. It generates only through `Model`."""
