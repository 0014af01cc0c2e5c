"""/infill"""

import functools
import math

from forerun._api.handle import Update
from forerun._errors import ContextLengthError, SettingError
from forerun._events import End, Event, chunk_of
from forerun._results import Stats
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.llama_cpp.errors import NOT_SUPPORTED, ContextExceeded, error_body
from forerun._server.llama_cpp.samplers import sampling_settings
from forerun._server.llama_cpp.schemas import InfillRequest
from forerun._server.notes import Notes
from forerun._server.progress import ProgressReports
from forerun._server.protocol import PreparedRequest, event_framing
from forerun._server.served import ServedModel
from forerun._server.warming import without_answer
from forerun._server.wire import server_sent_event, to_json
from forerun._settings.structure import without_lone_surrogates as mended
from forerun._text.infill import InfillIds, OtherFile, infill_ids, required_format
from forerun._text.line_limits import LineLimits

FRAMING = event_framing(error_body)
_UNNAMED_FILE = "tmp"  # as in llama.cpp
_CHUNK_FIELDS = {"text", "filename", "time"}  # editors keep the last for themselves


class PreparedInfill(PreparedRequest):
    def __init__(self, model: ServedModel, body: InfillRequest, called: float) -> None:
        self._only_warms = body.n_predict == 0
        n = body.n_cmpl or 1
        super().__init__(model, answers=n, samples=n)
        self.notes = notes = Notes()
        for chunk in body.input_extra or ():
            notes.add_unknown(chunk, _CHUNK_FIELDS, "a chunk of input_extra")
        given = {"max_tokens": 1 if self._only_warms else body.n_predict}
        self._settings = model.settings(given | sampling_settings(body, self.notes), None)
        milliseconds = max(body.t_max_predict_ms or 0, 0) or math.inf
        stops = functools.partial(
            LineLimits, indent=body.n_indent or 0, seconds=milliseconds / 1000
        )
        try:
            self._ids = _prompt(model, body, self._settings.get("max_tokens"))
            self.generation = model.runtime.generation(
                [self._ids], self._settings, n=n, called=called, new_stops=stops
            )
        except ContextLengthError as error:
            raise ContextExceeded(error) from None
        if self._ids.dropped_files:
            self.notes.append("the first chunks of input_extra do not fit, and are left out")
        self._paths, self._returns_tokens = body.response_fields, body.return_tokens
        self._progress = ProgressReports(body)
        self._counts = [0] * n  # of the tokens streamed so far
        self._has_new_line = [False] * n

    def whole(self, outputs: list[list[Event]]) -> object:
        answers = []
        for index, events in enumerate(map(self._shown, outputs)):
            text, tokens = self._read(index, events)
            end = events[-1]
            assert isinstance(end, End)
            answers.append(self._final(index, text, tokens if self._returns_tokens else [], end))
        return answers if len(answers) > 1 else answers[0]

    def frames(self, update: Update) -> str:
        index, events, frames = update.output, self._shown(update.events), []
        text, tokens = self._read(index, events)
        if (progress := self._progress.of(update)) or tokens:
            frames.append(self._partial(index, text, tokens) | progress)
        if events and isinstance(end := events[-1], End):
            frames.append(self._final(index, "", [], end))
        return "".join(server_sent_event(to_json(frame)) for frame in frames)

    def _shown(self, events: list[Event]) -> list[Event]:
        return without_answer(events) if self._only_warms else events

    def _read(self, index: int, events: list[Event]) -> tuple[str, list[int]]:
        chunk = chunk_of(events)
        self._counts[index] += len(chunk.tokens)
        self._has_new_line[index] |= "\n" in chunk.text
        return chunk.text, chunk.tokens

    def _partial(self, index: int, text: str, tokens: list[int]) -> Object:
        return {
            "index": index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": len(self._ids),
        }

    def _final(self, index: int, text: str, tokens: list[int], end: End) -> Object:
        count, word = self._counts[index], end.stop_string or ""
        has_ended = end.cause in ("end_token", "grammar_complete")
        most = 0 if self._only_warms else self._settings.get("max_tokens") or -1
        answer = self._partial(index, text, tokens) | {
            "stop": True,
            "model": self.model.name,
            "generation_settings": self._settings | {"n_predict": most, "seed": end.seed},
            "prompt": functools.partial(self.model.tokenizer.decode, self._ids),  # see `to_json`
            "has_new_line": self._has_new_line[index],
            "truncated": bool(self._ids.dropped_files) or end.cause == "context_full",
            "stop_type": "word" if word else "eos" if has_ended else "limit",
            "stopping_word": word,
            "tokens_cached": len(self._ids) + max(count - 1, 0),  # now, and not beforehand
            "timings": _timings(end.stats, count),
        }
        return _selected(answer, self._paths) if self._paths else answer


def _prompt(model: ServedModel, body: InfillRequest, max_tokens: int | None) -> InfillIds:
    vocabulary, room = model.runtime.vocabulary, model.runtime.room
    try:
        required_format(vocabulary)
    except SettingError as error:
        raise ApiError(str(error), code=NOT_SUPPORTED) from None
    files = [
        OtherFile(mended(chunk.get("filename") or _UNNAMED_FILE), mended(chunk["text"]))
        for chunk in body.input_extra or ()
    ]
    prefix, suffix = mended(body.input_prefix + (body.prompt or "")), mended(body.input_suffix)
    reserved = min(max_tokens or room.tokens, 1 + room.tokens // 4)
    return infill_ids(vocabulary, prefix, suffix, room, files, reserved)


def _timings(stats: Stats, predicted: int) -> Object:
    timings: Object = {"cache_n": stats.cached_tokens}
    read = stats.prompt_tokens - stats.cached_tokens
    for name, count, milliseconds, rate in (
        ("prompt", read, stats.prefill_ms, stats.prefill_tps),
        ("predicted", predicted, stats.decode_ms, stats.decode_tps),
    ):
        timings |= {
            f"{name}_n": count,
            f"{name}_ms": milliseconds,
            f"{name}_per_token_ms": 1000 / rate if rate else 0.0,
            f"{name}_per_second": rate or 0.0,
        }
    if stats.drafted_tokens:
        timings |= {"draft_n": stats.drafted_tokens, "draft_n_accepted": stats.accepted_tokens}
    return timings


def _selected(answer: Object, paths: list[str]) -> Object:
    """Each path that exists becomes a key of its own."""
    selected = {}
    for path in paths:
        value: object = answer
        for key in path.split("/"):
            if not isinstance(value, dict) or key not in value:
                break
            value = value[key]
        else:
            selected[path] = value
    return selected
