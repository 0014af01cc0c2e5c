"""Encodes pictures beside the loop, and puts their rows into spans."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun._backends.native.encoder import NativeRunner
from forerun._backends.protocol import Span
from forerun._cache.prompt import PlacedPicture
from forerun._engine.encoding import Encoding, EncodingLoop
from forerun._engine.engine import Engine
from forerun._errors import ForerunError, ModelError, SettingError
from forerun._formats.pictures import Damaged, Picture
from forerun._models.vision.base import Vision

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Of the rows that no request holds, for a picture after other words. The latest stay in any case.
_KEPT_BYTES = 128 << 20


@dataclass(eq=False)
class Encoded:
    """One picture's rows, for all the requests that have it."""

    digest: bytes
    task: Encoding | None = None
    result: "NDArray[np.float32] | ForerunError | None" = None  # set by the encoder's thread
    holders: int = 0

    @property
    def size(self) -> int:
        return getattr(self.result, "nbytes", 0)


class PictureEncoder:
    """Belongs to the loop's thread. Its own engine takes turns with the loop's on the cores."""

    def __init__(self, vision: Vision, runner: NativeRunner) -> None:
        self._engine = Engine(EncodingLoop(functools.partial(_encode, vision, runner), 1), [runner])
        self._held: dict[bytes, Encoded] = {}
        self._kept: OrderedDict[bytes, Encoded] = OrderedDict()  # from the least recently used
        self._news = threading.Event()

    def hold(self, picture: Picture, caller: object) -> Encoded:
        """Starts encoding it, unless that has been done or begun."""
        digest = picture.digest
        if not (encoded := self._held.get(digest) or self._kept.pop(digest, None)):
            encoded = Encoded(digest)
            deliver = functools.partial(_deliver, encoded, self._news)
            encoded.task = Encoding(picture, 1, id(caller), deliver)
            self._engine.submit([encoded.task])
        self._held[digest] = encoded
        encoded.holders += 1
        return encoded

    def release(self, encoded: Encoded, keep: bool) -> None:
        encoded.holders -= 1
        if encoded.holders:
            return
        del self._held[encoded.digest]
        if task := encoded.task:
            self._engine.cancel(task)
        encoded.task = None
        if keep and encoded.size:
            self._kept[encoded.digest] = encoded
            size = sum(each.size for each in self._kept.values())
            while size > max(_KEPT_BYTES, encoded.size):
                size -= self._kept.popitem(last=False)[1].size

    def wait(self, seconds: float) -> None:
        """Until some picture is done."""
        self._news.wait(seconds)
        self._news.clear()

    def close(self) -> None:
        self._engine.close()
        self._kept.clear()


def _deliver(
    encoded: Encoded, news: threading.Event, result: "NDArray[np.float32] | ForerunError"
) -> None:
    encoded.result = result
    news.set()


def _encode(
    vision: Vision, runner: NativeRunner, pictures: list[Picture]
) -> "list[NDArray[np.float32]]":
    import numpy as np

    (picture,) = pictures
    try:
        rows = np.ascontiguousarray(vision.encode(runner, picture.decode()), np.float32)
    finally:
        runner.release()
    if len(rows) != (tokens := vision.layout(*picture.size).text.count(vision.markers.row)):
        raise ModelError(f"the picture encoder gave {len(rows)} rows for {tokens} tokens")
    if not np.isfinite(rows).all():
        raise ModelError(
            "the picture encoder gave numbers that are not finite; its weights may be damaged, so "
            "download or convert it again"
        )
    return [rows]


class PromptPictures:
    """One job's pictures. Only those that the prefix cache lacks are ever encoded."""

    def __init__(
        self, placed: Sequence[PlacedPicture], encoder: PictureEncoder, keep: bool
    ) -> None:
        """`keep` says whether later requests may have their rows."""
        self._placed, self._encoder, self._keep = placed, encoder, keep
        self._held: dict[int, Encoded] = {}  # by the picture's number

    def are_ready(self, start: int) -> bool:
        """Whether the rows from this slot on can be run. Raises if a picture has failed."""
        for number, placed in enumerate(self._placed):
            if placed.runs[-1].stop > start and number not in self._held:
                self._held[number] = self._encoder.hold(placed.picture, self)
        self._release_before(start)
        # Each is read once, since the encoder's thread may set it meanwhile.
        results = {number: encoded.result for number, encoded in self._held.items()}
        for number, result in results.items():
            if isinstance(result, Damaged):
                raise SettingError(self._placed[number].picture.damaged(result.reason))
            if isinstance(result, ForerunError):
                raise result
        return all(result is not None for result in results.values())

    def fill(self, span: Span) -> None:
        start, stop = span.start, span.start + len(span.tokens)
        self._release_before(start)
        supplied = []
        for number, placed in enumerate(self._placed):
            if placed.runs[-1].stop <= start:
                continue
            rows, done = self._held[number].result, 0
            assert rows is not None and not isinstance(rows, ForerunError)
            for run in placed.runs:
                if (first := max(start, run.start)) < (end := min(stop, run.stop)):
                    own = rows[done : done + len(run)][first - run.start : end - run.start]
                    supplied.append((first - start, own))
                    if placed.bidirectional:
                        span.bounds = span.bounds or list(range(start + 1, stop + 1))
                        span.bounds[first - start : end - start] = [end] * (end - first)
                done += len(run)
        span.supplied = supplied
        if self._placed[0].grid:
            places = [self._position(slot) for slot in range(start, stop)]
            span.positions = [position for position, *_ in places]
            span.offsets = [offset for _, *offsets in places for offset in offsets]

    def close(self) -> None:
        while self._held:
            self._encoder.release(self._held.popitem()[1], self._keep)

    def _release_before(self, slot: int) -> None:
        """The rows of a large picture take much memory, and an answer may go on for long."""
        for number in [n for n in self._held if self._placed[n].runs[-1].stop <= slot]:
            self._encoder.release(self._held.pop(number), self._keep)

    def _position(self, slot: int) -> tuple[int, int, int]:
        """With its two offsets. A picture takes as many positions as its longer side has rows."""
        shift = 0
        for placed in self._placed:
            (run,), (height, width) = placed.runs, placed.grid or (0, 0)
            if slot < run.start:
                break
            if slot < run.stop:
                return run.start + shift, *divmod(slot - run.start, width)
            shift += max(height, width) - len(run)
        return slot + shift, 0, 0
