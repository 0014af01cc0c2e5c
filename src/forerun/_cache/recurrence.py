"""Decides where a sequence leaves snapshots of its recurrent state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forerun._cache.layout import SLACK
from forerun._cache.states import Snapshot, StateCache

NO_STATE = -1
_NEAR = 24  # tokens; reading so few again costs less than another snapshot
_LEAST_GRID = 2048
_EDITS = 20, 52, 512  # tokens before a chat's end; each of these costs one more pass


def edit_points(turn_starts: Collection[int], prompt_end: int) -> set[int]:
    """Checkpoints within a chat's long last message, for an edit near its end."""
    last_turn = max((at for at in turn_starts if at < prompt_end - 2 * _NEAR), default=prompt_end)
    return {prompt_end - back for back in _EDITS if prompt_end - last_turn > 2 * back + _NEAR}


@dataclass(slots=True)
class SequenceState:
    """Steps change its slot in place, so that it always stands at the last computed position."""

    slot: int = NO_STATE
    lost: bool = False  # a step was given up, and the slot stands nowhere
    position: int = 0  # where it stood before the step that is being scheduled
    saved: int = 0  # the position of its latest snapshot
    source: Snapshot | None = None  # where it resumed, if that is no checkpoint of its own
    trailing: Snapshot | None = None  # the latest within its answer
    spare: int | None = None  # a slot for a draft model's guesses


class Recurrence:
    """A snapshot is left before each checkpoint, on a sparse grid, and at a text's end.

    One more trails an answer. It serves the next turn if the state ran past the text's end, as it
    does when that end was inside a draft or among accumulated tokens.
    """

    def __init__(self, states: StateCache) -> None:
        self.states = states

    def resume(
        self,
        own: SequenceState,
        chain: Sequence[bytes],
        tokens: Sequence[int],
        position: int,
        checkpoints: Collection[int],
    ) -> None:
        """From 0, or from a position that has a snapshot. There has to be room for a slot."""
        if source := self.states.latest(chain, tokens, position):
            self.states.resume(source)
        # The snapshots that it would have left on its way here stay in use, as if it had.
        for point in sorted({min(point, position) for point in (*checkpoints, position)}):
            if snapshot := self.states.latest(chain, tokens, point):
                self.states.touch(snapshot)
        own.slot = self.states.take(source)
        serves = any(0 <= point - position <= _NEAR + SLACK for point in checkpoints)
        own.source = None if serves else source
        own.lost, own.position, own.saved = False, position, position

    def next_stop(self, own: SequenceState, checkpoints: Collection[int]) -> int | None:
        """Where its next chunk has to end, so that a snapshot can be taken there."""
        least = max(own.position, own.saved + _NEAR)
        return min((p - SLACK for p in checkpoints if p - SLACK > least), default=None)

    def arrive(
        self,
        own: SequenceState,
        chain: Sequence[bytes],
        tokens: Sequence[int],
        position: int,
        checkpoints: Collection[int],
        answering: bool,
    ) -> None:
        """Called between steps, with the position that the slot now stands at."""
        moved, own.position = position > own.position, position
        if not moved or position > len(tokens) or position - own.saved <= _NEAR:
            return
        is_due = position + SLACK in checkpoints
        is_due |= position - own.saved >= max(_LEAST_GRID, len(tokens) // 8)
        if not is_due and not answering:
            return
        if own.trailing:
            self.states.drop(own.trailing)
        own.trailing = None
        if (slot := self.states.copy(own.slot, worth=position - own.saved)) is not None:
            snapshot = self.states.publish(slot, chain, tokens, position, answering)
            own.saved = position
            if own.source and not own.source.is_shared and not answering:
                own.source.stale = True
            # One that was there already is somebody else's.
            own.trailing = snapshot if not is_due and snapshot.slot == slot else None

    def end(
        self,
        own: SequenceState,
        chain: Sequence[bytes],
        tokens: Sequence[int],
        position: int,
        answering: bool,
    ) -> None:
        """Its slot becomes a snapshot, unless that is lost, adds nothing, or ran past the text."""
        if own.lost or not max(own.saved, _NEAR) < position <= len(tokens):
            self.states.release(own.slot)
        else:
            self.states.publish(own.slot, chain, tokens, position, answering)
        if own.spare is not None:
            self.states.release(own.spare)
        own.slot, own.lost = NO_STATE, False
        own.spare = own.trailing = own.source = None

    def fork(self, own: SequenceState) -> bool:
        """Copies its state to its spare slot, for rows that may not stay. False without room."""
        own.spare = self.states.copy(own.slot, own.spare)
        return own.spare is not None
