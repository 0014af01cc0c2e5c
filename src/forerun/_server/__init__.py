"""The HTTP server and the chat page.

The modules here are the transport: bodies, limits, the queue, access, disconnects, shutdown and
metrics. Each protocol is a dialect in a subpackage, listed in `dialects.py`.
"""
