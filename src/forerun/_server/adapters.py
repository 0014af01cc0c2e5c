"""Which of a model's adapters a request gets."""

from forerun._api.runtime import Runtime
from forerun._server.errors import ApiError
from forerun._server.fields import LoraScale


def chosen_adapter(runtime: Runtime, given: str | list[LoraScale]) -> str | None:
    """The `lora` setting for a request's field."""
    names, is_fixed = runtime.adapters.names, isinstance(runtime.info.lora, str)
    if not isinstance(given, str):
        return _by_id(names, is_fixed, given)
    if given in names:
        return given
    remedy = "start the server with --lora NAME=SOURCE, or leave lora out"
    if names:
        remedy = f"choose one of {', '.join(map(repr, names))}, or leave lora out"
    elif is_fixed:
        remedy = "the one that it has applies to every request, so leave lora out"
    raise ApiError(f"the model has no adapter named {given[:100]!r}; {remedy}", "lora")


def _by_id(names: list[str], is_fixed: bool, given: list[LoraScale]) -> str | None:
    used = {entry.id: entry.scale for entry in given if entry.scale}
    if is_fixed:
        if used == {0: 1}:
            return None
        raise ApiError("the model's adapter applies to every request; leave lora out", "lora")
    if unknown := [id for id in used if not 0 <= id < len(names)]:
        message = f"the model has no adapter with the id {unknown[0]}; /lora-adapters lists them"
        raise ApiError(message, "lora")
    if list(used.values()) not in ([], [1]):
        message = "adapters cannot be mixed or scaled; give one the scale 1, and the others 0"
        raise ApiError(message, "lora")
    return next((names[id] for id in used), None)
