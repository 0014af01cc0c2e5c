"""Records a draft head as a plan of its own, over its model's caches."""

import array

from forerun import _native
from forerun._backends.native.recorder import Recorder
from forerun._backends.native.steps import Value
from forerun._backends.native.weights import PackedWeights
from forerun._models.caches import StatePart
from forerun._models.draft_head import DraftHead
from forerun._models.ops import AttentionParams, Linear
from forerun._models.weight import Weight
from forerun._native import RowSet


class HeadRecorder(Recorder):
    """The operations of `HeadOps`."""

    def given(self, width: int) -> Value:
        """A value that is filled before the plan runs."""
        out = Value(width, RowSet.all)
        self._record(lambda: None, [], [out])
        return out

    def embed_previous(self, table: Weight, scale: float) -> Value:
        out, matrix = Value(table.shape[1], RowSet.all), self._weights.matrix(table)
        self._record(lambda: self._plan.embed(matrix, scale, None, out.buffer, True), [], [out])
        return out

    def join(self, *parts: Value) -> Value:
        out = Value(sum(part.width for part in parts), parts[0].rows)
        self._record(lambda: self._plan.join([p.buffer for p in parts], out.buffer), parts, [out])
        return out

    def delay(self, x: Value, state: StatePart) -> Value:
        out = Value(x.width, x.rows)
        taps = memoryview(array.array("f", [1.0, 0.0] * x.width)).cast("B").cast("f")
        parts = state.offset, 2, 1, taps, None, _native.Activation.identity
        self._record(lambda: self._plan.convolve(x.buffer, out.buffer, *parts), [x], [out])
        return out

    def store(self, keys: Value, values: Value, params: AttentionParams) -> None:
        queries = Value(keys.width, RowSet.none)
        self._record(lambda: None, [], [queries])
        self.attend(queries, keys, values, params._replace(query_norm=None, sinks=None))


def record_head(
    plan: _native.Plan, head: DraftHead, hidden_size: int, weights: PackedWeights
) -> _native.DraftHead:
    recorder = HeadRecorder(plan, weights)
    given = recorder.given(hidden_size)
    state, scored = head.layers.run(recorder, given)
    centroids, used = head.clusters or (None, 0)
    (scores,) = recorder.project(scored, None, [Linear(centroids or head.short_rows)])
    tensors = recorder.finish(given, state, scored, scores)
    matrix = weights.matrix(head.short_rows if head.lists_all else head.output)
    output = matrix, head.short_list, used, head.logit_scale, head.logit_cap or 0.0
    return _native.DraftHead(plan, tensors, *output, head.has_cache)
