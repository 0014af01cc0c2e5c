"""A loaded model and its calls."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, Unpack, overload

from forerun._api.runtime import Prompt, Runtime
from forerun._api.streams import AsyncStream, MakeJob, Stream
from forerun._api.tokenizer import Tokenizer
from forerun._backends.protocol import Outcome
from forerun._engine import scheduler
from forerun._engine.jobs import Job, Scoring
from forerun._errors import ForerunError, SettingError
from forerun._results import Chunk, Info, Logprob, Result, join_chunks
from forerun._settings.fields import SWITCH, whole
from forerun._settings.generation import Settings, check_settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from forerun._api.bundle import Bundle


class Request:
    """A prompt with settings of its own, which override those given for the whole batch."""

    def __init__(self, prompt: Prompt, **settings: Unpack[Settings]) -> None:
        self.prompt, self.settings = prompt, settings

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Request({self.prompt!r}{settings})"


class _Answer:
    """Gathers a job's chunks, and wakes its reader only at the end."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._error: ForerunError | None = None
        self._done = threading.Event()

    def receive(self, item: Chunk | ForerunError) -> None:
        if isinstance(item, Chunk):
            self._chunks.append(item)
        else:
            self._error = item
        if not isinstance(item, Chunk) or item.finish_reason:
            self._done.set()

    def wait(self) -> Result | ForerunError:
        self._done.wait()
        return self._error or join_chunks(self._chunks)


class _Scores:
    """Gathers a reading's outcomes, and delivers them at the end as one list."""

    def __init__(
        self, targets: list[int], deliver: Callable[[list[Logprob] | Exception], None]
    ) -> None:
        self._targets, self._deliver = targets, deliver
        self._entries: list[Logprob] = []

    def receive(self, item: Outcome | ForerunError) -> None:
        if isinstance(item, ForerunError):
            self._deliver(item)
            return
        for entry in item.logprobs:
            self._entries.append(Logprob(self._targets[len(self._entries)], *entry))
        if len(self._entries) == len(self._targets):
            self._deliver(self._entries)


class Model:
    """Made by `forerun.load`. Threads may share it; their requests then share its passes.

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
        return self.generate_batch([Request(prompt, **settings)])[0]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """The answer in chunks, as it is made."""
        return Stream(self._runtime.engine, self._job_maker(prompt, settings))

    def astream(self, prompt: Prompt, **settings: Unpack[Settings]) -> AsyncStream:
        """The answer in chunks, for `async for`."""
        return AsyncStream(self._runtime.engine, self._job_maker(prompt, settings))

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
        check_settings(settings)
        answers: list[_Answer] = []
        jobs: list[Job] = []
        for item in prompts:
            request = item if isinstance(item, Request) else Request(item)
            samples = [_Answer() for _ in range(n)]
            answers += samples
            receivers = [sample.receive for sample in samples]
            try:
                layers = settings, request.settings
                jobs += runtime.generations(request.prompt, layers, receivers, called)
            except ForerunError as error:
                if not return_errors:
                    raise
                for receive in receivers:
                    receive(error)
        try:
            runtime.engine.submit(jobs)
            results = []
            for answer in answers:
                results.append(result := answer.wait())
                if isinstance(result, ForerunError) and not return_errors:
                    raise result
            return results
        except BaseException:
            for job in jobs:
                runtime.engine.cancel(job)
            raise

    def score(
        self, prompt: Prompt, continuation: str | Sequence[int], *, logprobs: int = 0
    ) -> list[Logprob]:
        """Each continuation token's log probability, with its `logprobs` likeliest rivals.

        A string continuation is tokenized on its own, with no start token or space put before it.
        """
        runtime = self._runtime
        runtime.require("logits", "scoring")
        top = min(whole(0).check("logprobs", logprobs), self.info.vocabulary)
        ids = runtime.prompt_ids(prompt)
        if isinstance(continuation, str):
            continuation = runtime.vocabulary.encode_continuation(continuation)
        targets = runtime.token_ids(continuation, "a continuation must be a string or token ids")
        runtime.require_room(len(ids) + len(targets), to_generate=False)
        if not targets:
            return []
        outcomes = self._read(ids + targets[:-1], len(ids) - 1, targets, top)
        entries = [entry for outcome in outcomes for entry in outcome.logprobs]
        return [Logprob(token, *entry) for token, entry in zip(targets, entries, strict=True)]

    def logits(self, token_ids: Sequence[int]) -> "NDArray[np.float32]":
        """Raw logits, of shape (tokens, vocabulary): row i is for the token after token i."""
        import numpy as np

        self._runtime.require("logits", "logits")
        ids = self._fitting_ids(self._runtime.token_ids(token_ids))
        logits, row = np.empty((len(ids), self.info.vocabulary), np.float32), 0
        for outcome in self._read(ids, 0, [], 0):
            assert outcome.logits is not None
            logits[row : row + len(outcome.logits)] = outcome.logits
            row += len(outcome.logits)
        return logits

    def close(self) -> None:
        """Ends any running requests with an error, and frees the weights, cache and threads."""
        self._runtime.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<forerun.Model {self.info.source} on {self.info.device}>"

    def _job_maker(self, prompt: Prompt, settings: Settings) -> MakeJob:
        called = time.perf_counter()
        return lambda deliver: self._runtime.generations(prompt, [settings], [deliver], called)[0]

    def _samples(
        self, prompts: Sequence[Prompt], n: int, settings: Mapping[str, object], called: float
    ) -> "Bundle[Chunk]":
        """Not yet started: the chunks of what `generate_batch` gives, by their result's index."""
        from forerun._api.bundle import Bundle  # asyncio is slow to import

        bundle: Bundle[Chunk] = Bundle(self._runtime.engine)
        for number, prompt in enumerate(prompts):
            receivers = [bundle.receiver(number * n + sample) for sample in range(n)]
            bundle.jobs += self._runtime.generations(prompt, [settings], receivers, called)
        return bundle

    def _scores(self, texts: Sequence[list[int]], top: int) -> "Bundle[list[Logprob]]":
        """Not yet started: for each text of two tokens or more, entries for all but the first."""
        from forerun._api.bundle import Bundle

        bundle: Bundle[list[Logprob]] = Bundle(self._runtime.engine)
        top = min(top, self.info.vocabulary)
        for number, ids in enumerate(texts):
            if targets := ids[1:]:
                self._runtime.require("logits", "logprobs")
                salt = self._runtime.new_cache_salt()
                sequence = scheduler.Sequence(ids[:-1], len(targets), salt, read_from=0)
                receive = _Scores(targets, bundle.receiver(number)).receive
                bundle.jobs.append(Scoring(sequence, targets, top, receive))
        return bundle

    def _fitting_ids(self, prompt: Prompt) -> list[int]:
        """The ids of a prompt, which has to fit the context but may fill it."""
        ids = self._runtime.prompt_ids(prompt)
        self._runtime.require_room(len(ids), to_generate=False)
        return ids

    def _load(self) -> tuple[int, int]:
        """How many jobs are running, and how many are waiting."""
        return self._runtime.engine.load()

    @property
    def _closed(self) -> bool:
        return self._runtime.engine.closed

    def _read(self, ids: list[int], first: int, targets: list[int], top: int) -> Iterator[Outcome]:
        """The outcomes for rows `first` and on, a few rows at a time."""
        engine = self._runtime.engine
        items: queue.SimpleQueue[Outcome | ForerunError] = queue.SimpleQueue()
        sequence = scheduler.Sequence(
            ids, len(ids), self._runtime.new_cache_salt(), read_from=first
        )
        job, missing = Scoring(sequence, targets, top, items.put), len(ids) - first
        try:
            engine.submit([job])
            while missing:
                if isinstance(item := items.get(), ForerunError):
                    raise item
                missing -= len(item.logprobs if item.logits is None else item.logits)
                yield item
        finally:
            engine.cancel(job)
