"""A loaded model and its calls."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, Unpack, overload

from forerun._api.handle import RequestHandle
from forerun._api.runtime import Prompt, Runtime
from forerun._api.streams import AsyncStream, Stream
from forerun._api.tokenizer import Tokenizer
from forerun._errors import ForerunError, SettingError
from forerun._events import Embedded, Failure, LogitRows, Ranked, logprobs_of, only_event, result_of
from forerun._results import Info, Logprob, Result
from forerun._settings.fields import SWITCH, whole
from forerun._settings.generation import Settings, check_settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Request:
    """A prompt with settings of its own, which override those given for the whole batch."""

    def __init__(self, prompt: Prompt, **settings: Unpack[Settings]) -> None:
        self.prompt, self.settings = prompt, settings

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Request({self.prompt!r}{settings})"


class Model:
    """Made by `forerun.load`. Threads may share it, and their requests are batched together.

    A prompt is a string (continued as it is), a list of token ids, or a list of messages (put
    through the chat template).
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.tokenizer = Tokenizer(runtime)

    @property
    def info(self) -> Info:
        return self._runtime.info

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Result:
        """The whole answer."""
        with self._runtime.generation([prompt], settings).warn_of_notes() as handle:
            return result_of(next(handle.collect()))

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """The answer in chunks, as it is made."""
        return Stream(self._runtime.generation([prompt], settings).warn_of_notes())

    def astream(self, prompt: Prompt, **settings: Unpack[Settings]) -> AsyncStream:
        """The answer in chunks, for `async for`."""
        return AsyncStream(self._runtime.generation([prompt], settings).warn_of_notes())

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        n: int = ...,
        return_errors: Literal[False] = ...,
        **settings: Unpack[Settings],
    ) -> list[Result]: ...

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        n: int = ...,
        return_errors: bool,
        **settings: Unpack[Settings],
    ) -> list[Result | ForerunError]: ...

    def generate_batch(
        self,
        prompts: Iterable[Prompt | Request],
        *,
        n: int = 1,
        return_errors: bool = False,
        **settings: Unpack[Settings],
    ) -> Sequence[Result | ForerunError]:
        """`n` results for each prompt, in order, computed together.

        With `return_errors`, a failed item's error stands in its place instead of being raised.
        """
        called, runtime = time.perf_counter(), self._runtime
        n, return_errors = whole(1).check("n", n), SWITCH.check("return_errors", return_errors)
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise SettingError("prompts must be a list of prompts; for a single one use generate")
        runtime.require_use("completion")
        check_settings(settings)
        handle = RequestHandle(runtime.engine)
        for item in prompts:
            request = item if isinstance(item, Request) else Request(item)
            try:
                runtime.add_samples(handle, request.prompt, [settings, request.settings], n, called)
            except ForerunError as error:
                if not return_errors:
                    raise
                for _ in range(n):
                    handle.add_ended(Failure(error))
        results: list[Result | ForerunError] = []
        with handle.warn_of_notes():
            for events in handle.collect():
                if return_errors and isinstance(failure := events[-1], Failure):
                    results.append(failure.error)
                else:
                    results.append(result_of(events))
        return results

    def score(
        self,
        prompt: Prompt,
        continuation: str | Sequence[int],
        *,
        logprobs: int = 0,
        lora: str | None = None,
    ) -> list[Logprob]:
        """Each continuation token's log probability, with the top `logprobs` alternatives.

        A string continuation is tokenized on its own, with no start token or space put before it.
        """
        runtime = self._runtime
        runtime.require("logits", "scoring")
        top = whole(0).check("logprobs", logprobs)
        ids, pictures = runtime.ids_and_pictures(prompt)
        if isinstance(continuation, str):
            runtime.vocabulary.refuse_if_far_too_long(continuation, runtime.room)
            continuation = runtime.vocabulary.encode_continuation(continuation)
        complaint = "a continuation must be a string or token ids"
        targets = runtime.ids_to_run(continuation, complaint, after=len(ids))
        runtime.require_room(len(ids) + len(targets), to_generate=False)
        if not targets:
            return []
        with runtime.scoring(
            [ids + targets], len(ids), top, lora=lora, pictures=pictures
        ) as handle:
            return logprobs_of(next(handle.collect()))

    def logits(self, token_ids: Sequence[int], *, lora: str | None = None) -> "NDArray[np.float32]":
        """Raw logits, of shape (tokens, vocabulary): row i is for the token after token i."""
        import numpy as np

        self._runtime.require("logits", "logits")
        ids = self._runtime.fitting_ids(self._runtime.ids_to_run(token_ids))
        logits, row = np.empty((len(ids), self.info.vocabulary), np.float32), 0
        with self._runtime.logits(ids, lora) as handle:
            # Copied as they come, so that the rows are never all in memory twice.
            for event in (event for update in handle.stream() for event in update.events):
                assert isinstance(event, LogitRows)
                logits[row : row + len(event.rows)] = event.rows
                row += len(event.rows)
        return logits

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> "NDArray[np.float32]":
        """A row for each text, pooled and normalised as the model's own files say.

        `dimensions` keeps the first so many, normalised again if the model normalises.
        `prompt_name` chooses one of the model's prompts, such as "query", to go before each text.
        A text that is too long is refused, unless `truncate` lets it be cut.
        """
        import numpy as np

        with self._runtime.embedding(
            texts, dimensions=dimensions, prompt_name=prompt_name, truncate=truncate
        ) as handle:
            size = dimensions or self.info.embedding_size or 0
            vectors = np.empty((handle.outputs, size), np.float32)
            for update in handle.stream(eager=False):
                vectors[update.output] = only_event(update.events, Embedded).vector
        return vectors

    def rerank(
        self,
        query: str | Sequence[int],
        documents: str | Iterable[str | Sequence[int]],
        *,
        truncate: bool = False,
    ) -> "NDArray[np.float32]":
        """The model's raw score for each document, in their order. Higher is more relevant."""
        import numpy as np

        with self._runtime.reranking(query, documents, truncate=truncate) as handle:
            scores = [only_event(events, Ranked).score for events in handle.collect()]
        return np.array(scores, np.float32)

    def close(self) -> None:
        """Ends any running requests with an error, and frees the weights, cache and threads."""
        self._runtime.engine.close()
        if self.info.backend == "torch" and self.info.device != "cpu":
            from forerun._backends.torch.device import release_memory

            release_memory(self.info.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<forerun.Model {self.info.source} on {self.info.device}>"


def runtime_of(model: Model) -> Runtime:
    """For the server and the terminal, which need more than the public interface offers."""
    return model._runtime
