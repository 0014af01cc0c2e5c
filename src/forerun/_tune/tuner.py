"""Shares the time between writing and fitting, and keeps the best head."""

import contextlib
import dataclasses
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from forerun._api.runtime import Runtime
from forerun._engine.jobs import fresh_seed
from forerun._errors import ForerunError
from forerun._models.network import Network
from forerun._tune.corpus import LARGEST_HALF, Records, examples
from forerun._tune.countdown import Countdown
from forerun._tune.fitting import Fitter, examples_a_second
from forerun._tune.head_file import Head
from forerun._tune.judging import judge, judged_examples
from forerun._tune.workspace import Workspace
from forerun._tune.writing import Writer

_EPOCHS = 8  # over each token. Beyond that, the time is better spent on more text
_LEAST_EPOCHS = 2  # over all the text, in any fit
_SLACK = 1.5  # a fit that turns out quicker than planned goes on to so many times its plan
_FIT_SHARES = 0.15, 0.6  # of the time: at least; and at most, for the sake of new text
_WARM_UP, _COOL_DOWN = 5, 0.8  # of the learning rate: steps, and a share of the fit
_FEWEST_EXAMPLES = 256
_SAVE_SECONDS = 15.0
_END_SECONDS = 0.5  # to write the head and exit


class Result(NamedTuple):
    head: Head  # the one that loads now find
    accuracy: float
    judged: int  # held-out tokens
    rival: float | None  # the accuracy of the head that lost, if there were two
    is_new: bool


class Tuner:
    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        workspace: Workspace,
        pool: Executor,
        clock: Countdown,
    ) -> None:
        self._runtime, self._network, self._workspace = runtime, network, workspace
        self._pool, self._clock, self._threads = pool, clock, runtime.info.threads
        self._speed = examples_a_second(network.config, pool, self._threads)

    def run(self, earlier: Head | None) -> Result:
        """Writes and then fits. Only a long tune, whose text outgrows its room, does so again."""
        began = self._clock.left
        result = self._round(earlier)
        while self._clock.left > max(began / 10, _SAVE_SECONDS):
            later = self._round(result.head)
            result = later if later.is_new else later._replace(is_new=result.is_new, rival=None)
        return result

    def _round(self, earlier: Head | None) -> Result:
        self._write()
        workspace, network = self._workspace, self._network
        records = workspace.text()
        judged = len(judged_examples(records))
        if len(examples(records, held_out=False)) < _FEWEST_EXAMPLES or not judged:
            raise ForerunError(
                f"the time ran out after {workspace.kept:,} tokens, too few to learn from; "
                "run it again with more --minutes, and it goes on from there"
            )
        head = self._fit(records, workspace.fit or earlier, judged * (2 if earlier else 1))
        self._clock.show("judging", f"{judged:,} held-out tokens")
        verdict = judge(head, network, records, self._pool)
        rival = judge(earlier, network, records, self._pool) if earlier else None
        if earlier and rival and not verdict.beats(rival):
            return Result(earlier, rival.accuracy, judged, verdict.accuracy, is_new=False)
        head = dataclasses.replace(head, sharpness=verdict.sharpness)
        workspace.publish(head)
        return Result(
            head, verdict.accuracy, judged, rival.accuracy if rival else None, is_new=True
        )

    def _owed(self, more: int = 0) -> int:
        """The examples that the next fit should see, once `more` tokens are written."""
        workspace = self._workspace
        unfitted = _EPOCHS * (workspace.written + more) - workspace.fitted
        kept = min(workspace.kept + more, workspace.capacity)
        return min(max(unfitted, _LEAST_EPOCHS * kept), _EPOCHS * kept)

    def _write(self) -> None:
        workspace, clock = self._workspace, self._clock
        writer = Writer(self._runtime, self._network.config.hidden_size, fresh_seed())
        least, most = (share * clock.left for share in _FIT_SHARES)
        most = max(most, self._owed() / self._speed)
        before, saved = workspace.written, clock.left
        try:
            while writer.tokens < workspace.capacity * 3 // 4:
                unsaved = before + writer.tokens - workspace.written
                if clock.left <= min(max(least, self._owed(unsaved) / self._speed), most):
                    break
                writer.collect(0.1)
                clock.show("writing", f"{before + writer.tokens:,} tokens")
                if saved - clock.left >= _SAVE_SECONDS or unsaved > workspace.capacity // 16:
                    workspace.add_text(writer.take())
                    saved = clock.left
        finally:
            writer.stop()
            workspace.add_text(writer.take())

    def _fit(self, records: Records, start: Head | None, to_judge: int) -> Head:
        """The learning rate reaches zero when just enough time is left to judge the result."""
        workspace, clock, rng = self._workspace, self._clock, np.random.default_rng(fresh_seed())
        clock.show("fitting", f"{len(records):,} tokens")
        tensors = start.tensors if start else None
        fitter = Fitter(self._network, records, tensors, self._pool, self._threads, rng)
        most, before, began = _SLACK * self._owed(), workspace.fitted, clock.left
        steps, done, share, saved = 0, 0, 0.0, began

        def save() -> Head:
            head = Head(fitter.tensors, fitter.short_list)
            if not all(np.abs(tensor).max() < LARGEST_HALF for tensor in head.tensors.values()):
                raise ForerunError(
                    "the head's weights grew without bound, so none was saved; delete "
                    f"{workspace.folder}, and try again"
                )
            workspace.save_fit(head, before + done)
            return head

        try:
            while share < 1:
                steps += 1
                done += fitter.step(min(1, steps / _WARM_UP, (1 - share) / _COOL_DOWN))
                left = clock.left
                spent = max(began - left, 1e-6)
                self._speed = done / spent
                # Judging an example takes about as long as learning from it.
                allowed = began - to_judge / self._speed - _END_SECONDS
                share = max(done / most, spent / max(allowed, spent))
                clock.show("fitting", f"epoch {done / len(records):.1f}")
                if saved - left >= _SAVE_SECONDS:
                    save()
                    saved = left
        except KeyboardInterrupt:
            with contextlib.suppress(ForerunError):
                save()
            raise
        return save()
