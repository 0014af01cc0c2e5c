"""Lays a step's spans out as padded integer arrays, on the host.

A step runs as one pass, or as a few if its spans differ much in size. A pass is a batch with one
*line* for each span, and all lines are padded to the same number of rows.

Each row carries the interval [enter, leave) that its subtree takes in a depth-first walk. Row i
attends to row j exactly if enter[j] <= enter[i] < leave[j], in a chain and in a tree alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun._backends.protocol import LAST_SAMPLE, Draft, Span
from forerun._backends.sampling import SETTINGS, noise_key
from forerun._backends.torch.slots import IDLE_SLOT, SlotSampler, sampler_of
from forerun._cache.recurrence import NO_STATE

PAGE_TOKENS = 32
FIRST_PAGE = 1  # the cache's own page comes before the engine's, and has these two cells:
ZERO_CELL = 0  # never written. Padding reads it, since even a masked NaN would spread
SINK_CELL = 1  # never seen: rows that are not kept are written to it
# The same for the recurrent states.
ZERO_STATE, SINK_STATE, FIRST_STATE = range(3)

SCAN_CHUNK = 64  # rows that a recurrence takes at once

MOST_FIXED_ROWS = 256  # in a pass of fixed shape
LEAST_FIXED_KEYS = 256
# A span that is longer in either way is a prefill. Reading the cache in place costs time and memory
# for each row, and with more rows than this, one copy for all of them costs far less.
_MOST_DECODE_ROWS = 64
# Of a row and a key, in a pass that reads in place, unless it has just one row. This bounds its
# memory, and keeps its indexes within 32 bits.
MOST_PAIRS = 1 << 17
_LONGEST_DECODE_CHAIN = 2  # a draft model is often two tokens behind
PREFILL_STEP = 128  # a padded prefill's keys are a multiple of this, and so are its rows above it
_LEAST_PREFILL_ROWS = 16
_CHEAP_KEYS = 1 << 15  # this many padding keys cost less than another pass


class RowColumn:
    """The columns of `rows`."""

    TOKEN = 0
    POSITION = 1  # for rope
    SLOT = 2  # in its sequence's cache
    ENTER = 3
    LEAVE = 4
    BOUND = 5  # the row sees its ancestors, and also this many of the line's first rows
    NEEDS = 6  # the row is stored only if the output with this index is on the accepted path
    PARENT = 7  # the row before it in its text; -1 for the line's first
    CELLS = 8  # and on, one for each cache group: the cell for the row's keys and values


class OutputColumn:
    """The columns of `outputs`. A sampling span has its chain's last row, then its draft's rows."""

    ROW = 0
    PARENT = 1  # the index of the parent's output
    ACCEPTABLE = 2
    KEY = 3  # the noise key, in two columns: low half, then high half
    COUNT = 5


class LineColumn:
    """The columns of `lines`."""

    START = 0
    SAMPLER = 1  # the sequence's slot in the device's sampler
    OLD_STATE = 2  # where its recurrent state is read
    NEW_STATE = 3  # and where it is written
    LEAD = 4  # how many rows come before the tail; see Layout
    STORABLE = 5  # the rows of the chain and the guesses
    COUNT = 6


class TableColumn:
    """The columns of each of `tables`."""

    FIRST_SLOT = 0  # the slot at which the first listed page starts; above 0 under a sliding window
    PAGES = 1  # and on: the page numbers


class PassShape(NamedTuple):
    lines: int
    rows: int  # per line
    outputs: int  # per line
    sampled: int  # how many of a line's first outputs are sampled; 0 if no span samples
    keys: int  # per line: room for the cached keys, and then for the rows' own
    fixed: bool = False  # whether the shape is a bucket, which can be compiled and replayed
    prefill: bool = False  # if not, the pass reads the cache in place


class Prefill(NamedTuple):
    """What the host knows of a prefill's lines."""

    starts: list[int]  # of each line, padding included
    end: int  # the slot after the furthest row
    chains: bool  # whether every row sees just the rows up to itself


class Layout(NamedTuple):
    lines: NDArray[np.int64]  # (lines, LineColumn.COUNT)
    rows: NDArray[np.int64]  # (lines, rows, RowColumn.CELLS + groups)
    outputs: NDArray[np.int64]  # (lines, outputs, OutputColumn.COUNT)
    settings: NDArray[np.float32]  # (lines, len(SETTINGS))
    tables: list[NDArray[np.int64]]  # for each cache group: (lines, 1 + pages)
    # A recurrence takes each line's lead in chunks, and then its tail, which may branch, at once.
    # In a long pass a tail is the chain's last row and the draft, and this is the longest one's
    # length. In a short pass it is None, and all rows are the tail.
    tail: int | None


def plan_passes(
    spans: Sequence[Span], buckets: bool, cheap_rows: int
) -> list[tuple[PassShape, list[int]]]:
    """Groups the spans into passes, and returns each pass's shape and its spans' indexes.

    Joining may grow a pass to twice its spans' own rows, plus `cheap_rows`.
    """
    shapes = [_own_shape(span, buckets) for span in spans]
    passes: list[tuple[PassShape, list[int]]] = []
    rows = keys = 0  # the size of the newest pass, without padding
    kinds = [(shape.fixed, not shape.prefill, *shape) for shape in shapes]
    for i in sorted(range(len(spans)), key=kinds.__getitem__, reverse=True):
        own = shapes[i]
        rows, keys = rows + own.rows, keys + own.keys
        if passes and not spans[i].read_rows and not spans[passes[-1][1][0]].read_rows:
            shape, members = passes[-1]
            # A prefill is not replayed and copies its keys, so decoding stays out of it.
            if (shape.fixed, shape.prefill) == (own.fixed, own.prefill):
                both = _joined([spans[j] for j in (*members, i)], shape, own, buckets)
                if (
                    both.lines * both.rows <= 2 * rows + cheap_rows
                    and both.lines * both.keys <= 2 * keys + _CHEAP_KEYS
                    and not (both.fixed and both.lines * both.rows > MOST_FIXED_ROWS)
                    and (both.prefill or both.lines * both.rows * both.keys <= MOST_PAIRS)
                ):
                    passes[-1] = both, [*members, i]
                    continue
        passes.append((own, [i]))
        rows, keys = own.rows, own.keys
    return passes


def lay_out(spans: Sequence[Span], shape: PassShape, windows: Sequence[int | None]) -> Layout:
    """`windows` has each cache group's sliding window. The samplers must have slots already."""
    is_long = not shape.fixed and shape.rows > SCAN_CHUNK
    layout = Layout(
        np.zeros((shape.lines, LineColumn.COUNT), np.int64),
        np.zeros((shape.lines, shape.rows, RowColumn.CELLS + len(windows)), np.int64),
        np.zeros((shape.lines, shape.outputs, OutputColumn.COUNT), np.int64),
        np.ones((shape.lines, len(SETTINGS)), np.float32),
        [_table(spans, shape, group, window) for group, window in enumerate(windows)],
        1 + max(len(s.draft.tokens) if s.draft else 0 for s in spans) if is_long else None,
    )
    # A row of padding sees itself, so that no softmax is empty. No other row sees it.
    layout.lines[:, LineColumn.SAMPLER] = IDLE_SLOT
    layout.rows[..., RowColumn.ENTER] = np.arange(shape.rows)
    layout.rows[..., RowColumn.LEAVE] = layout.rows[..., RowColumn.ENTER] + 1
    layout.rows[..., RowColumn.PARENT] = layout.rows[..., RowColumn.ENTER] - 1
    layout.rows[..., RowColumn.CELLS :] = SINK_CELL
    layout.lines[:, LineColumn.OLD_STATE] = ZERO_STATE
    layout.lines[:, LineColumn.NEW_STATE] = SINK_STATE
    for span, line, rows, outputs, settings in zip(spans, *layout[:4], strict=False):
        line[LineColumn.START] = span.start
        line[LineColumn.LEAD] = len(span.tokens) - 1 if is_long else 0
        line[LineColumn.STORABLE] = len(span.tokens) + (span.draft.guesses if span.draft else 0)
        if span.state != NO_STATE:
            line[LineColumn.OLD_STATE] = FIRST_STATE + span.state if span.start else ZERO_STATE
            line[LineColumn.NEW_STATE] = FIRST_STATE + span.state
        depths = _fill_rows(rows, span)
        if sampler := sampler_of(span):
            line[LineColumn.SAMPLER], settings[:] = sampler.slot, sampler.settings
            _fill_outputs(outputs, span, sampler, depths)
        else:
            count = len(span.tokens)
            outputs[: span.read_rows, OutputColumn.ROW] = range(count - span.read_rows, count)
    return layout


def lay_out_prefill(spans: Sequence[Span], shape: PassShape) -> Prefill:
    drafts = [span.draft or Draft([], []) for span in spans]
    branches = any(parent != i - 1 for draft in drafts for i, parent in enumerate(draft.parents))
    return Prefill(
        [span.start for span in spans] + [0] * (shape.lines - len(spans)),
        max(s.start + len(s.tokens) + len(d.tokens) for s, d in zip(spans, drafts, strict=True)),
        not branches and not any(span.bounds for span in spans),
    )


def lay_out_masks(spans: Sequence[Span], shape: PassShape, vocab_size: int) -> NDArray[np.int32]:
    masks = np.full((shape.lines, shape.sampled, -(-vocab_size // 32)), -1, np.int32)
    for span, line in zip(spans, masks, strict=False):
        if span.sample and span.sample.masks:
            rows = 1 + (span.draft.guesses if span.draft else 0)
            line[:rows] = np.frombuffer(span.sample.masks, np.int32).reshape(rows, -1)
    return masks


def lay_out_ancestors(layout: Layout, reach: int) -> NDArray[np.int64]:
    """At [line, row, n]: the row n + 1 before it in its text. Earlier passes' count down from -1.

    On the device this would be a chain of gathers, which takes torch.compile exponential time.
    """
    parents = layout.rows[..., RowColumn.PARENT]
    ancestors = np.empty((*parents.shape, reach), np.int64)
    last = np.indices(parents.shape)[1]
    for n in range(reach):
        further = np.take_along_axis(parents, last.clip(0), 1)
        last = ancestors[..., n] = np.where(last < 0, last - 1, further)
    return ancestors


def bucket(lines: int, rows: int, keys: int) -> PassShape:
    """The smallest fixed shape with this much room: powers of two, every row sampled."""
    rows = _power_of_two(rows)
    keys = max(LEAST_FIXED_KEYS, _power_of_two(keys))
    return PassShape(_power_of_two(lines), rows, rows, rows, keys, fixed=True)


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _whole_pages(keys: int) -> int:
    return round_up(keys, PAGE_TOKENS)


def _own_shape(span: Span, buckets: bool) -> PassShape:
    draft = span.draft or Draft([], [])
    rows = len(span.tokens) + len(draft.tokens)
    fixed = bucket(1, rows, span.start + _power_of_two(rows))
    most_rows = min(_MOST_DECODE_ROWS, max(1, MOST_PAIRS // fixed.keys))
    prefill = len(span.tokens) > _LONGEST_DECODE_CHAIN or rows > most_rows
    if buckets and span.sample and not prefill:
        return fixed
    sampled = 1 + draft.guesses if span.sample else 0
    outputs = max(1 + len(draft.tokens), span.read_rows)
    shape = PassShape(1, rows, outputs, sampled, _whole_pages(span.start + rows), prefill=prefill)
    return _padded(shape, span.start) if buckets and prefill else shape


def _joined(spans: Sequence[Span], a: PassShape, b: PassShape, buckets: bool) -> PassShape:
    rows, start = max(a.rows, b.rows), max(span.start for span in spans)
    if a.fixed:
        return bucket(len(spans), rows, start + rows)
    outputs, sampled = max(a.outputs, b.outputs), max(a.sampled, b.sampled)
    keys = _whole_pages(start + rows)
    shape = PassShape(len(spans), rows, outputs, sampled, keys, prefill=a.prefill)
    return _padded(shape, start) if buckets and a.prefill else shape


def _padded(shape: PassShape, start: int) -> PassShape:
    """One of a few shapes for a prefill, since a GPU chooses or builds kernels for each new one."""
    rows, outputs = (
        min(_power_of_two(count), round_up(count, PREFILL_STEP))
        for count in (max(shape.rows, _LEAST_PREFILL_ROWS), shape.outputs)
    )
    lines, keys = _power_of_two(shape.lines), round_up(start + rows, PREFILL_STEP)
    return shape._replace(lines=lines, rows=rows, outputs=outputs, keys=keys)


def _table(
    spans: Sequence[Span], shape: PassShape, group: int, window: int | None
) -> NDArray[np.int64]:
    """A group with a window lists only the pages that the window can reach."""
    keys = (
        min(shape.keys, _whole_pages(window + PAGE_TOKENS + shape.rows)) if window else shape.keys
    )
    table = np.zeros((shape.lines, TableColumn.PAGES + keys // PAGE_TOKENS), np.int64)
    for span, line in zip(spans, table, strict=False):
        first = max(0, span.start + 1 - window) // PAGE_TOKENS if window else 0
        pages = span.tables[group][first : -(-span.start // PAGE_TOKENS)]
        line[TableColumn.FIRST_SLOT] = first * PAGE_TOKENS
        line[TableColumn.PAGES :][: len(pages)] = pages
    return table


def _fill_rows(rows: NDArray[np.int64], span: Span) -> list[int]:
    """Returns the depth of the chain's last row, which is 0, and of each row of the draft."""
    draft, chain = span.draft or Draft([], []), len(span.tokens)
    tokens = span.tokens + draft.tokens
    if tokens[0] == LAST_SAMPLE and (sampler := sampler_of(span)):
        tokens[0] = sampler.last_token()

    # Node 0 is the chain's last row, and node i + 1 is row i of the draft.
    sizes, depths, enters = [1] * (1 + len(draft.tokens)), draft.depths(), [chain - 1]
    for node in range(len(draft.tokens), 0, -1):
        sizes[draft.parents[node - 1] + 1] += sizes[node]
    vacant = [chain]  # by node: where its next child's interval starts
    for node, parent in enumerate(draft.parents, 1):
        enters.append(vacant[parent + 1])
        vacant[parent + 1] += sizes[node]
        vacant.append(enters[node] + 1)

    def with_draft(numbers: Sequence[int]) -> list[int]:
        return [*numbers[:-1], *(numbers[-1] + depth for depth in depths)]

    slots = with_draft(range(span.start, span.start + chain))
    count, storable = len(tokens), chain + draft.guesses
    rows[:count, RowColumn.TOKEN], rows[:count, RowColumn.SLOT] = tokens, slots
    rows[:count, RowColumn.POSITION] = with_draft(span.positions) if span.positions else slots
    if span.bounds:
        rows[:chain, RowColumn.BOUND] = [bound - span.start for bound in span.bounds]
    rows[chain - 1 : count, RowColumn.ENTER] = enters
    rows[:chain, RowColumn.LEAVE] = count
    rows[chain:count, RowColumn.PARENT] = [chain + parent for parent in draft.parents]
    rows[chain - 1 : count, RowColumn.LEAVE] = [
        sum(pair) for pair in zip(enters, sizes, strict=True)
    ]
    for group, pages in enumerate(span.tables):
        rows[:storable, RowColumn.CELLS + group] = [
            (FIRST_PAGE + pages[slot // PAGE_TOKENS]) * PAGE_TOKENS + slot % PAGE_TOKENS
            for slot in slots[:storable]
        ]
    rows[chain:storable, RowColumn.NEEDS] = range(1, 1 + draft.guesses)
    return depths


def _fill_outputs(
    outputs: NDArray[np.int64], span: Span, sampler: SlotSampler, depths: list[int]
) -> None:
    draft, root = span.draft or Draft([], []), len(span.tokens) - 1
    outputs[:, OutputColumn.ROW] = root
    outputs[: len(depths), OutputColumn.ROW] = range(root, root + len(depths))
    branches = set()
    for node, branch in enumerate(zip(draft.parents[: draft.guesses], draft.tokens, strict=False)):
        outputs[node + 1, OutputColumn.PARENT] = branch[0] + 1
        # Of siblings with the same token, only the first can be accepted.
        outputs[node + 1, OutputColumn.ACCEPTABLE] = branch not in branches
        branches.add(branch)
    outputs[: 1 + draft.guesses, OutputColumn.KEY :] = [
        noise_key(sampler.sampling.noise_seed, sampler.position + depth)
        for depth in depths[: 1 + draft.guesses]
    ]
