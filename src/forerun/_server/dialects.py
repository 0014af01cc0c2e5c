"""The protocols that the server speaks. No other module of the transport imports one."""

from forerun._server import openai

DIALECTS = [
    openai.DIALECT,
]
