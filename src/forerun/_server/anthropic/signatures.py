"""The signature of a thinking block. It proves nothing, but clients drop a block that has none."""

import base64
import hashlib

_HOLDS_THOUGHT = "forerun1:"


def signature_of(thought: str, *, is_hidden: bool) -> str:
    """A thought that is not displayed travels in its signature, so that it comes back."""
    if is_hidden:
        return _HOLDS_THOUGHT + base64.b64encode(thought.encode()).decode()
    return base64.b64encode(hashlib.sha256(thought.encode()).digest()).decode()


def thought_in(signature: object) -> str:
    """Empty for any other signature."""
    if not isinstance(signature, str) or not signature.startswith(_HOLDS_THOUGHT):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HOLDS_THOUGHT)).decode()
    except ValueError:
        return ""
