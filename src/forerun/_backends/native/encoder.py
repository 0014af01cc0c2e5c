"""Runs an encoder's stages, each as one call into C++."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from forerun import _native
from forerun._backends.native.plans import new_caches
from forerun._backends.native.recorder import Recorder
from forerun._backends.native.weights import MappedWeights
from forerun._backends.protocol import Interrupted, Span
from forerun._models.caches import CacheGroup
from forerun._models.encoder import Batch, Stage
from forerun._models.weight import Weight
from forerun._settings.options import KvFormat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class _Recording(NamedTuple):
    plan: _native.Plan
    pages: int  # that each of its caches has
    results: list[tuple[_native.Tensor, int]]  # with their widths


class NativeRunner:
    """Used by one thread at a time, apart from `set_interrupted`."""

    def __init__(
        self, weights: MappedWeights, isa: str, team: _native.Team, kv_cache: KvFormat = "f16"
    ) -> None:
        self._weights, self._isa, self._team, self._kv_cache = weights, isa, team, kv_cache
        self._recordings: dict[Stage, _Recording] = {}
        self._interrupted = False

    def run(self, stage: Stage, batch: Batch) -> "list[NDArray[np.float32]]":
        import numpy as np

        pages = sum(-(-length // _native.PAGE_TOKENS) for length in batch.lengths)
        recording = self._recordings.get(stage)
        if not recording or recording.pages < pages:  # pages take memory only once written
            recording = self._recordings[stage] = self._record(stage, 2 * pages)
        recording.plan.set_interrupted(self._interrupted)
        if not recording.plan.encode(list(_spans(batch, len(stage.caches)))):
            raise Interrupted
        results = []
        for tensor, width in recording.results:
            results.append(np.empty((sum(batch.lengths), width), np.float32))
            recording.plan.copy_rows(tensor, results[-1])
        return results

    def floats(self, vector: Weight) -> "NDArray[np.float32]":
        import numpy as np

        return np.frombuffer(self._weights.views[vector].toreadonly(), np.float32)

    def release(self) -> None:
        """Frees the buffers of the passes so far."""
        self._recordings = {}

    def set_interrupted(self, interrupted: bool) -> None:
        self._interrupted = interrupted
        for recording in list(self._recordings.values()):
            recording.plan.set_interrupted(interrupted)

    def _record(self, stage: Stage, pages: int) -> _Recording:
        groups = [CacheGroup(spec, 1) for spec in stage.caches]
        caches = new_caches(groups, [pages] * len(groups), self._kv_cache)
        plan = _native.Plan(self._isa, self._team, caches)
        recorder = Recorder(plan, self._weights)
        results = stage.forward(recorder)
        widths = [result.width for result in results]
        return _Recording(plan, pages, list(zip(recorder.finish(*results), widths, strict=True)))


def _spans(batch: Batch, groups: int) -> Iterator[Span]:
    import numpy as np

    positions = offsets = supplied = None
    if batch.positions is not None:
        axes = batch.positions.reshape(len(batch.positions), -1)
        positions = axes[:, 0].tolist()
        if axes.shape[1] > 1:
            offsets = np.pad(axes[:, 1:] - axes[:, :1], [(0, 0), (0, 3 - axes.shape[1])])
    if batch.supplied is not None:
        supplied = np.ascontiguousarray(batch.supplied, np.float32)
    row = page = 0
    for length in batch.lengths:
        rows, pages = slice(row, row + length), -(-length // _native.PAGE_TOKENS)
        yield Span(
            [list(range(page, page + pages))] * groups,
            0,
            [0] * length if batch.tokens is None else list(batch.tokens[rows]),
            positions=positions and positions[rows],
            bounds=[length] * length,
            offsets=None if offsets is None else offsets[rows].ravel().tolist(),
            supplied=() if supplied is None else [(0, supplied[rows])],
        )
        row, page = rows.stop, page + pages
