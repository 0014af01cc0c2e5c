"""The server's limits. docs/server.md states each figure."""

BODY_BYTES = 4 * 2**20  # without its pictures
PICTURE_BYTES = 64 * 2**20  # of all the pictures in a request, as Base64
BODY_SECONDS = 30.0  # for a request's body to arrive
SLOWEST_UPLOAD = 2**20  # bytes that earn a body with pictures one more second
HELD_BYTES = 2**28  # of all the bodies that are arriving or waiting to be checked
SMALL_BODY_BYTES = 2**16  # such a body is taken even beyond that limit
HELD_BYTES_WITH_PICTURES = 3 * 2**26  # a body over BODY_BYTES leaves the rest to others
QUEUED_PICTURE_BYTES = 2**29  # of all the answers that are running or waiting
JSON_DEPTH = 64
UNKNOWN_FIELDS = 64
CHOICES = 128  # in one request: prompts times n
INPUTS = 2048  # texts to embed, or documents to rerank, in one request
REPEATED_QUERY = 2**22  # a query's characters, up to the context, times the documents
STOP_STRINGS = 32
STOP_LENGTH = 256  # characters
TOP_LOGPROBS = 20
SCORED_TOKENS = 2**18  # prompt tokens that one request may get logprobs for
LOGPROBS = 2**20  # held for one request: choices times tokens times (1 + top logprobs)
# /tokenize counts a text of this many characters and tokens, however small the context is.
COUNTED = (2**20, 2**18)
DECODED_TOKENS = 2**19  # for /detokenize, or the context if that is more
LOOKAHEAD_ROWS = 256  # guesses in a pass, each with a row of logits
QUEUE = 256  # answers running or waiting, of all requests
RETRY_SECONDS = 1
KEEP_ALIVE_SECONDS = 5.0  # the longest that a stream is silent
STALL_SECONDS = 60.0  # for a client to read any of what is sent to it
SHUTDOWN_SECONDS = 20.0  # for running answers to finish
