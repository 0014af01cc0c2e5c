"""Gives older chat templates the variable `preserve_thinking`, which newer ones have.

A template that drops the thoughts of earlier turns changes an agent's whole last turn when the next
question comes, and all of it has to be read again.
"""

PRESERVE_THINKING = "preserve_thinking"

# The tests by which templates tell the present turn from earlier ones.
_IS_PRESENT = (
    "loop.index0 > ns.last_query_index",  # Qwen3 and Qwen3.5
    "loop.index0 > ns_turn.last_user_idx",  # Gemma 4
    "not future_final_message.found",  # gpt-oss
)


def can_keep_thoughts(source: str) -> bool:
    return PRESERVE_THINKING in source or any(test in source for test in _IS_PRESENT)


def keeping_thoughts(source: str) -> str:
    """The template for a chat that sets the variable. It writes every turn as the present one."""
    if PRESERVE_THINKING not in source:
        for test in _IS_PRESENT:
            # Not plainly the variable, since a template is probed without any.
            source = source.replace(test, f"({PRESERVE_THINKING} is not false)")
    return source
