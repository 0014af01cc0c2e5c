"""What the dialects have in common about a model's thoughts."""

import base64

from forerun._server.fields import Object
from forerun._server.notes import Notes
from forerun._server.served import ServedModel
from forerun._text.kept_thoughts import PRESERVE_THINKING, can_keep_thoughts

_PACKED = "forerun:"


def packed_thought(text: str) -> str:
    """For an opaque field that clients send back in place of the thought. It is no secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpacked_thought(packed: object) -> str | None:
    """None for anything that `packed_thought` did not make."""
    if not isinstance(packed, str) or not packed.startswith(_PACKED):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        return None


def thinking_effort(model: ServedModel, asked: str | None) -> str:
    """The effort for a request that turns thinking on."""
    effort: str | None = asked or model.defaults.get("reasoning_effort")
    return "medium" if effort is None or effort == "none" else effort


def keep_earlier_thoughts(model: ServedModel, given: Object, notes: Notes | None) -> None:
    """Changes a request's settings, unless they or the defaults say what to do with those."""
    variables = given.get("chat_template_kwargs") or {}
    if PRESERVE_THINKING in {*variables, *(model.defaults.get("chat_template_kwargs") or ())}:
        return
    if any(map(can_keep_thoughts, model.runtime.vocabulary.templates.values())):
        given["chat_template_kwargs"] = variables | {PRESERVE_THINKING: True}
    elif notes is not None and "thinking" in model.runtime.info.capabilities:
        notes.add("keeping the thoughts of earlier turns is up to this model's chat template")
