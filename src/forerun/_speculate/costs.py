"""What a pass costs by its number of rows, as measured on this machine while it works."""

import bisect
from collections import deque

_FIRST_GUESS = 0.12  # cost per extra row; optimistic, since only sizes that are tried get measured
_NEAR = 24  # passes; timings further apart also differ by context length and machine load
_SAMPLES = 15
_SPACING = 4  # passes between samples, so that the _NEAR passes of a stall cannot move their median
_LIFETIME = 4000  # passes; costs expire, or a size once measured as slow would never be retried
_REFRESH = 16  # passes between rebuilds of the table, once it has settled


class PassCosts:
    """Costs are relative to a pass of one row. Each sample compares two recent passes."""

    def __init__(self) -> None:
        self.unit_seconds: float | None = None  # what a pass of one row takes at present
        self._passes = 0
        self._latest: dict[int, tuple[int, float]] = {}  # by rows: (pass number, seconds)
        # By rows: (pass number, the rows of a smaller pass, how many times longer this one took).
        self._ratios: dict[int, deque[tuple[int, int, float]]] = {}
        self._rows, self._costs = [1], [1.0]
        self._known: dict[int, float] = {}

    def relative(self, rows: int) -> float:
        if rows not in self._known:
            self._known[rows] = self._interpolate(rows)
        return self._known[rows]

    def record(self, rows: int, seconds: float) -> None:
        self._passes += 1
        now = self._passes
        self._latest = {r: seen for r, seen in self._latest.items() if now - seen[0] <= _NEAR}
        self._latest[rows] = now, seconds
        smallest, unsettled = min(self._latest), False
        if smallest < rows:
            ratios = self._ratios.setdefault(rows, deque(maxlen=_SAMPLES))
            if len(ratios) < 3 or now - ratios[-1][0] >= _SPACING:
                ratios.append((now, smallest, seconds / max(self._latest[smallest][1], 1e-9)))
                unsettled = len(ratios) <= 3 or rows not in self._rows
        if unsettled or now % _REFRESH == 0:
            self._rebuild()
        unit = seconds / self.relative(rows)
        before = self.unit_seconds or unit
        self.unit_seconds = 0.8 * before + 0.2 * min(unit, 2 * before)  # a stall counts for little

    def _rebuild(self) -> None:
        self._rows, self._costs, self._known = [1], [1.0], {}
        for rows, ratios in sorted(self._ratios.items()):
            age = self._passes - ratios[-1][0]
            if age > _LIFETIME:
                del self._ratios[rows]
            # A few samples may all be from one stall, so their size is soon open to another try.
            if age > _LIFETIME * (len(ratios) / _SAMPLES) ** 2:
                continue
            samples = [ratio * self._interpolate(smaller) for _, smaller, ratio in ratios]
            if len(samples) < 3:  # one slow pass should not rule a size out
                samples.append(self._interpolate(rows))
            # More rows never cost less, nor more than in proportion.
            least, most = self._costs[-1], self._costs[-1] * rows / self._rows[-1]
            median = sorted(samples)[(len(samples) - 1) // 2]  # `statistics` is slow to import
            self._costs.append(min(max(median, least), most))
            self._rows.append(rows)

    def _interpolate(self, rows: int) -> float:
        known, costs = self._rows, self._costs
        above = bisect.bisect_left(known, rows)
        if above == len(known):
            slope = (costs[-1] - 1) / (known[-1] - 1) if len(known) > 1 else _FIRST_GUESS
            return costs[-1] + slope * (rows - known[-1])
        if known[above] == rows:
            return costs[above]
        share = (rows - known[above - 1]) / (known[above] - known[above - 1])
        return costs[above - 1] + share * (costs[above] - costs[above - 1])
