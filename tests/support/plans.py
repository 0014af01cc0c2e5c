"""Plans of the C++ core, made by hand."""

from forerun import _native
from forerun._native import RowSet

TEAM = _native.Team(_native.Pool(), 2)


def lookup_plan(matrix, isa):
    """A token's logits are its row of the matrix. There is one cache group, of one page."""
    f16 = _native.KvFormat.f16
    cache = _native.KvCache(1, 1, 2, 0, 1, _native.KvCache.least_page_bytes(1, 1, 2, f16), f16)
    plan, sets = _native.Plan(isa, TEAM, (cache,)), (RowSet.all, RowSet.outputs, RowSet.logits)
    rows, outputs, logits = (plan.add_tensor(matrix.columns, each) for each in sets)
    plan.embed(matrix, 1.0, None, rows)
    plan.select_rows(rows, outputs)
    plan.select_rows(outputs, logits)
    plan.finish(logits)
    return plan
