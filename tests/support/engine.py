"""Looking inside a model's engine."""

import time


def loop_of(model):
    return model._runtime.engine._loop


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def assert_idle_without_leaks(model):
    loop = loop_of(model)
    draft_model = loop._speculator.draft_model
    caches = [loop.cache, *([draft_model.cache] if draft_model else [])]
    wait_until(
        lambda: not loop.busy and not any(c.pool.held_bytes or c.states.held for c in caches)
    )
    assert [(c.pool.lost_pages, c.states.lost_slots) for c in caches] == [(0, 0)] * len(caches)


def page_bytes_of(model):
    """A page in every group."""
    return sum(group.page_bytes for group in loop_of(model).cache.layout.groups)


def watch_steps(model, before=None, backend=None):
    """A list that gains each step's spans. The engine calls `before` with them first."""
    backend, steps = backend or loop_of(model)._backend, []
    submit = backend.submit

    def watched(spans):
        steps.append(spans)
        if before:
            before(spans)
        return submit(spans)

    backend.submit = watched
    return steps
