"""Maps `reasoning_effort` onto the variables that a chat template has for it."""

from collections.abc import Mapping
from typing import Any

from forerun._errors import setting_error
from forerun._text.template_probe import TemplateProbe

# The values that turn thinking off and on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "disable_reasoning": (True, False),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
}
_DIALS = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_USUAL_LEVELS = ("low", "medium", "high")
_UNUSUAL_LEVELS = ("none", "no_think", "minimal", "xhigh")
_NEAREST_LEVELS = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "low"),
    "low": ("low", "medium"),
    "medium": ("medium", "high"),
    "high": ("high", "xhigh"),
}


def effort_variables(
    effort: str, probe: TemplateProbe, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """A variable counts only if it changes the prompt: templates use such names for locals too."""
    if effort not in _NEAREST_LEVELS:
        message = f"reasoning_effort must be one of {', '.join(_NEAREST_LEVELS)}, not {effort!r}"
        raise setting_error("reasoning_effort", message)
    switches = {
        name: values
        for name, values in _SWITCHES.items()
        if name in probe.source and len({probe.under((name, v)) for v in values} - {""}) == 2
    }
    variables = {name: values[effort != "none"] for name, values in switches.items()}
    for name, (off, _) in switches.items():
        # Keywords win, but here they cannot: a thought is closed at once under "none".
        if effort == "none" and keywords.get(name) not in (None, off):
            raise setting_error(
                "reasoning_effort",
                f'reasoning_effort "none" contradicts {name} in chat_template_kwargs; give one',
            )
    thinking = [(name, on) for name, (_, on) in switches.items()]
    for name in (name for name in _DIALS if name in probe.source):
        levels = _levels(name, probe, thinking)
        if level := next((level for level in _NEAREST_LEVELS[effort] if level in levels), None):
            variables[name] = level
    return variables


def _levels(name: str, probe: TemplateProbe, thinking: list[tuple[str, Any]]) -> list[str]:
    """A template may print any level that it is given, so it has to name the unusual ones."""
    source = probe.source.replace('"', "'")
    named = [level for level in _UNUSUAL_LEVELS if f"'{level}'" in source]
    prompts = {level: probe.under(*thinking, (name, level)) for level in (*named, *_USUAL_LEVELS)}
    known = [level for level, prompt in prompts.items() if prompt]
    return known if len({prompts[level] for level in known}) > 1 else []
