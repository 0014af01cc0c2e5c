"""Finds the draft head that the options ask for, and gives the model's network with it."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from forerun._errors import ModelError, SettingError
from forerun._formats.handles import ModelFiles, Touched, stamp_at
from forerun._formats.head_files import downloaded_assistants, heads_beside
from forerun._formats.ollama_store import weights_at
from forerun._formats.source import local_model, local_path, locate
from forerun._models.checkpoint import Checkpoint
from forerun._models.draft_head import WrongHead
from forerun._models.heads.shipped import built_in, open_shipped, takes_assistant
from forerun._models.heads.tuned import is_tuned, open_tuned, tuned_folder, tuned_path
from forerun._models.network import Network
from forerun._settings.options import NO_HEAD, LoadOptions
from forerun._text.vocabulary import Vocabulary

T = TypeVar("T")

_BUILT_IN = "built in"  # as the source of a head in the model's own files
# SentencePiece numbers single characters last. These are ASCII, its space, and usual punctuation.
_CHARACTERS = (
    *string.printable,
    *map(chr, (0x2581, *range(0xA0, 0x100), *range(0x2010, 0x2027))),
)
_SPARE_TOKEN = re.compile(r"unused|reserved|^\[PAD\d+\]$")


@dataclasses.dataclass(frozen=True)
class Heads:
    """The heads of one model. No weight is read, but for the norms in its fingerprint."""

    checkpoint: Checkpoint
    vocabulary: Vocabulary | None  # without it, a head's short list lacks a few tokens
    options: LoadOptions
    files: ModelFiles

    def attempt(self, use: Callable[[Network], T]) -> tuple[T, list[str]]:
        """Calls `use` with the network and its head. Also returns notes for the user.

        If that fails with a head that nobody asked for, it goes on to the next head, or to none.
        """
        notes = list(self.checkpoint.notes)
        if asked := asked_head(self.options):
            path = local_path(asked) or locate(asked, progress=bool(self.options.progress))
            return use(self._open(path, asked)), notes
        for with_head in () if self.options.draft_head else self._found():
            try:
                return use(with_head()), notes
            except Touched:
                raise
            except WrongHead:
                pass  # another model's, which happens to be near
            except (ModelError, SettingError) as error:
                notes.append(f"a draft head is left unused: {error}")
        return use(self.checkpoint.network), list(dict.fromkeys(notes))

    def _found(self) -> Iterator[Callable[[], Network]]:
        """The best first."""
        checkpoint, network = self.checkpoint, self.checkpoint.network
        if stored := built_in(checkpoint):
            yield lambda: stored.attach(network, _BUILT_IN, self._wanted())
        model = checkpoint.files if isinstance(checkpoint.files, Path) else checkpoint.files.path
        paths = []
        if checkpoint.family.has_mtp or takes_assistant(checkpoint.family):
            paths += heads_beside(model)
        if takes_assistant(checkpoint.family):
            paths += downloaded_assistants(model)
        for path in paths:
            yield functools.partial(self._open, path, str(path))
        if stamp_at(tuned_folder()):
            yield self._tuned

    def _tuned(self) -> Network:
        network = self.checkpoint.network
        if not stamp_at(path := tuned_path(network)):
            raise WrongHead(f"{tuned_folder()} has only other models' heads")
        return dataclasses.replace(network, draft_head=open_tuned(path, network, self.files))

    def _open(self, path: Path, source: str) -> Network:
        network, path = self.checkpoint.network, weights_at(path)[0]
        if is_tuned(path, self.files):
            head = dataclasses.replace(open_tuned(path, network, self.files), source=source)
            return dataclasses.replace(network, draft_head=head)
        if path.is_dir() or path.name in ("config.json", "model.safetensors"):
            path = local_model(str(path)) or path
        return open_shipped(path, source, self.checkpoint, self._wanted(), self.files)

    def _wanted(self) -> list[int]:
        """Tokens that answers are full of, although their ids may be high."""
        if not self.vocabulary:
            return []
        tokenizer = self.vocabulary.tokenizer
        added = tokenizer.get_added_tokens_decoder().items()
        characters = map(tokenizer.token_to_id, _CHARACTERS)
        return [
            *(id for id, token in added if not _SPARE_TOKEN.search(token.content)),
            *(id for id in characters if id is not None),
        ]


def asked_head(options: LoadOptions) -> str | None:
    """The source of the head, if the options name one."""
    return None if options.draft_head == NO_HEAD else options.draft_head
