"""A chat's state, and the answering of its messages."""

import contextlib
from collections.abc import Sequence

from forerun import ContextLengthError
from forerun._api.handle import RequestHandle
from forerun._api.runtime import chat_ids
from forerun._cli.attachments import Attachment, message_with, picture_named_in
from forerun._cli.chat.conversation import (
    Conversation,
    Message,
    pictures_in,
    with_answer,
    without_pictures,
)
from forerun._cli.chat.keyboard import listening_for_stop
from forerun._cli.chat.models import ChatModel
from forerun._cli.chat.screen import Screen, note
from forerun._cli.prefill import updates_after_prefill
from forerun._cli.report import counted, duration, generated, rate
from forerun._cli.uses import require_vision
from forerun._events import End, Event, chunk_of
from forerun._formats.pictures import MOST_PICTURES
from forerun._settings.structure import CONSTRAINTS


class Session:
    """A message that fails leaves the conversation as it was."""

    def __init__(
        self,
        model: ChatModel,
        conversation: Conversation,
        screen: Screen,
        *,
        typed: bool,
        quiet: bool,
        progress: bool,
    ) -> None:
        self.model, self.conversation, self.typed = model, conversation, typed
        self.attachments: list[Attachment] = []  # for the next message, until that has an answer
        self.unanswered: str | None = None  # a message that got no answer, for /retry
        self.file: str | None = None  # last loaded or saved
        self.leaving = False
        self._screen, self._quiet, self._progress = screen, quiet, progress
        self._room = model.runtime.info.context

    @property
    def attached(self) -> str:
        return ", ".join(attachment.name for attachment in self.attachments)

    def attach(self, attachments: Sequence[Attachment]) -> None:
        self._require_seen(attachments)
        self.attachments += attachments

    def replace(self, conversation: Conversation) -> None:
        self.conversation, self.unanswered = conversation, None

    def measure_again(self) -> None:
        """For another model."""
        self._room, self.conversation.dropped = self.model.runtime.info.context, 0

    def send(self, text: str) -> None:
        self.unanswered = text
        message = {"role": "user", "content": message_with(self.attachments, text)}
        try:
            self._require_seen(self.attachments)
            if not pictures_in(message) and (path := picture_named_in(text)) and self.model.sees:
                note(f"The model gets only the name {path}; /image attaches the picture.")
            self.answer([*self.conversation.messages, message])
        finally:
            if self.unanswered is None:
                self.attachments = []
            elif self.attachments:
                kind = "image" if all(each.picture for each in self.attachments) else "file"
                note(f"Still attached: {self.attached}. /unset {kind} drops that.")

    def answer(self, messages: list[Message]) -> None:
        """These messages and their answer become the conversation, once there is some answer.

        If the last one is an assistant's, the answer goes on from it.
        """
        seen = messages if self.model.sees else without_pictures(messages)
        asked = Conversation(seen, self.conversation.dropped)
        events: list[Event] = []
        try:
            with self._request(asked).warn_of_notes() as handle:
                if more := asked.dropped - self.conversation.dropped:
                    note(
                        f"The context is full: dropped the oldest {counted(more, 'turn')} "
                        "from what the model sees. /save still writes them all."
                    )
                with listening_for_stop(handle.cancel) if self.typed else contextlib.nullcontext():
                    pictures = pictures_in(seen[-1]) or pictures_in(*asked.prompt())
                    updates = updates_after_prefill(handle, shown=self._progress, pictures=pictures)
                    verbatim = bool(self.model.settings.keys() & CONSTRAINTS)
                    with self._screen.answer(verbatim=verbatim) as show:
                        for update in updates:
                            events += update.events
                            if (chunk := chunk_of(update.events)).tokens:
                                show(chunk.reasoning, chunk.text)
        finally:
            said = chunk_of(events)
            if said.finish_reason or said.text:
                answered = with_answer(messages, said.reasoning, said.text)
                self.replace(Conversation(answered, asked.dropped))
        if events and isinstance(end := events[-1], End):
            self._report(end)
        elif said.text:
            note("Stopped. The answer so far is kept.")
        else:
            note("Stopped before any answer. /retry asks again.")

    def _require_seen(self, attachments: Sequence[Attachment]) -> None:
        for attachment in attachments:
            if attachment.picture:
                require_vision(self.model.runtime.info, attachment.name)

    def _request(self, asked: Conversation) -> RequestHandle:
        """Drops old turns from `asked` until it fits, and makes the request for its answer."""
        continues = asked.messages[-1]["role"] == "assistant"
        settings = self.model.settings | {"continue_final_message": continues}
        runtime = self.model.runtime

        def count(messages: list[Message]) -> int:
            if pictures_in(*messages) > MOST_PICTURES:
                return self._room + 1
            try:
                return len(chat_ids(runtime.vocabulary, messages, settings, runtime.room))
            except ContextLengthError:  # far too long to be worth counting
                return self._room + 1

        while True:
            asked.fit(count, self._room, settings.get("max_tokens"))
            try:
                return runtime.generation([asked.prompt()], settings)
            except ContextLengthError as error:
                if error.context >= self._room:
                    raise
                self._room = error.context  # the KV cache holds less than the context

    def _report(self, end: End) -> None:
        stats = end.stats
        used = stats.prompt_tokens + stats.generated_tokens
        if end.cause == "max_tokens":
            note("Cut short by max_tokens.")
        elif end.cause == "context_full":
            self._room = min(self._room, used)
            note("Cut short: the context is full.")
        if not self._quiet:
            pictures = f" ({duration(stats.vision_ms)} for pictures)" if stats.vision_ms else ""
            note(
                f"{generated(stats)}{rate(stats.decode_tps)}, first in {duration(stats.ttft_ms)}"
                f"{pictures}, context {used / self._room:.0%}, seed {end.seed}"
            )
