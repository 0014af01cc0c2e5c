"""From a request's options to Forerun's settings."""

from collections.abc import Iterator

from forerun._engine.jobs import fresh_seed
from forerun._server.errors import ApiError
from forerun._server.fields import UNLIMITED, Object, ThoughtFields, declared_settings
from forerun._server.ollama.schemas import LOAD_OPTIONS, AnswerRequest, OllamaOptions
from forerun._server.served import ServedModel
from forerun._server.thoughts import thinking_effort

_ANY_SEED = -1


def settings_of(model: ServedModel, body: AnswerRequest) -> Object:
    """What a request sets, but for what only one route has."""
    options = _merged(body)
    if (options.repeat_last_n or 0) >= model.runtime.room.tokens:
        options.repeat_last_n = UNLIMITED
    given = options.sampling() | declared_settings(options, ThoughtFields)
    if options.seed == _ANY_SEED:
        given["seed"] = fresh_seed()
    most = options.max_tokens if options.num_predict is None else options.num_predict
    if most is not None:
        given["max_tokens"] = most if most > 0 else UNLIMITED
    if body.format not in (None, ""):
        if "json_schema" in given:
            raise ApiError("give format or json_schema, not both")
        given["json_schema"] = {"type": "object"} if body.format == "json" else body.format
    if body.logprobs:
        given["logprobs"] = body.top_logprobs or 0
    return given | {"reasoning_effort": _effort(model, body.think, options.reasoning_effort)}


def notes_on(model: ServedModel, body: AnswerRequest) -> Iterator[str]:
    """About what has an effect in Ollama, and none here."""
    options, tokens = _merged(body), model.runtime.room.tokens
    if options.num_ctx not in (None, tokens):
        yield f"num_ctx has no effect: the context is {tokens}, and --context sets it"
    extras = [part.model_extra or {} for part in (body, body.options) if part]
    if names := [name for name in LOAD_OPTIONS if any(e.get(name) is not None for e in extras)]:
        yield f"the server's flags say how a model is loaded, not {', '.join(names)}"
    if body.truncate:
        yield "truncate has no effect: a prompt that is too long is refused"
    if body.shift:
        yield "shift has no effect: an answer ends when the context is full"
    if body.top_logprobs and not body.logprobs:
        yield "top_logprobs has no effect without logprobs"
    if body.think not in (None, False, "none") and not model.runtime.vocabulary.thought_format:
        yield "think has no effect: this model does not think"


def _merged(body: AnswerRequest) -> OllamaOptions:
    """What is in `options` wins over what is beside it."""
    values = {
        name: value
        for part in filter(None, (body, body.options))
        for name in OllamaOptions.model_fields
        if (value := getattr(part, name)) is not None
    }
    return OllamaOptions.model_construct(**values)


def _effort(model: ServedModel, think: bool | str | None, level: str | None) -> str | None:
    """`level` is the request's `reasoning_effort`."""
    if think is True:
        return thinking_effort(model, level)
    return "none" if think is False else think or level
