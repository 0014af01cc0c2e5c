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
    all_pages = [loop.pages, *([draft_model.pages] if draft_model else [])]
    wait_until(lambda: not loop.busy and all(p.available == p.count for p in all_pages))
    assert [pages.unaccounted for pages in all_pages] == [0] * len(all_pages)


def watch_steps(model, before=None):
    """A list that gains each step's spans. The engine calls `before` with them first."""
    backend, steps = loop_of(model)._backend, []
    submit = backend.submit

    def watched(spans):
        steps.append(spans)
        if before:
            before(spans)
        return submit(spans)

    backend.submit = watched
    return steps
