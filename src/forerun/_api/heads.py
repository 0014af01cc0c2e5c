"""Finds the draft head that the options ask for, and gives the model's network with it."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from forerun._errors import ModelError, SettingError
from forerun._formats.handles import ModelFiles, Touched
from forerun._formats.source import local_path, locate
from forerun._models.checkpoint import Checkpoint
from forerun._models.heads.tuned import is_tuned, open_tuned, tuned_path
from forerun._models.network import Network
from forerun._settings.options import NO_HEAD, LoadOptions
from forerun._text.vocabulary import Vocabulary

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Heads:
    """The heads of one model. No weight is read."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary
    options: LoadOptions
    files: ModelFiles

    def attempt(self, use: Callable[[Network], T]) -> tuple[T, list[str]]:
        """Calls `use` with the network and its head. Also returns notes for the user.

        If that fails with a head that nobody asked for, it goes on to the next head, or to none.
        """
        if asked := asked_head(self.options):
            return use(self._open(self._locate(asked), asked)), []
        notes = []
        for path in () if self.options.draft_head else self._found():
            try:
                return use(self._open(path, str(path))), notes
            except Touched:
                raise
            except (ModelError, SettingError) as error:
                notes.append(f"a draft head is left unused: {error}")
        return use(self.checkpoint.network), notes

    def _found(self) -> Iterator[Path]:
        """The best first."""
        if (tuned := tuned_path(self.checkpoint.network)).is_file():
            yield tuned

    def _locate(self, source: str) -> Path:
        return local_path(source) or locate(source, progress=bool(self.options.progress))

    def _open(self, path: Path, source: str) -> Network:
        network = self.checkpoint.network
        if not is_tuned(path, self.files):
            raise ModelError(f"{source} holds no draft head; `forerun tune` makes one")
        head = dataclasses.replace(open_tuned(path, network, self.files), source=source)
        return dataclasses.replace(network, draft_head=head)


def asked_head(options: LoadOptions) -> str | None:
    """The source of the head, if the options name one."""
    return None if options.draft_head == NO_HEAD else options.draft_head
