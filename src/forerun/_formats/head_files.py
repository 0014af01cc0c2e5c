"""Where a model's draft head may lie, by the names that publishers use."""

import contextlib
import re
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf_names import gguf_heads, is_gguf, likeness
from forerun._formats.handles import stamp_at
from forerun._formats.hub_cache import repositories

_FOLDER = "MTP"  # in which some publishers keep further copies of a head
_ASSISTANT = re.compile(r"gemma-?4.*[-_.]assistant", re.IGNORECASE)


def heads_beside(model: Path) -> list[Path]:
    """Beside a model's folder or GGUF file, the likeliest first. They may be other models'."""
    model = model.absolute()
    if model.is_dir():
        sibling = Path(f"{model}-assistant")
        return [sibling] if stamp_at(sibling) and sibling.is_dir() else []
    root = model.parent
    if root.name.lower() in model.name.lower().rpartition("-0000")[0]:
        root = root.parent  # parts often lie in a folder named for their type
    folders = filter(stamp_at, {model.parent, root, root / _FOLDER})
    files = [f for at in folders for f in at.glob("*") if is_gguf(f.name) and stamp_at(f)]
    names = [f.relative_to(root).as_posix() for f in files if f != model and f.is_file()]
    heads = gguf_heads(names, model.relative_to(root).as_posix())
    others = (name for name in names if name not in heads)
    heads += sorted(n for n in others if _ASSISTANT.search(n) or n.startswith(f"{_FOLDER}/"))
    return [root / name for name in heads]


def downloaded_assistants(model: Path) -> list[Path]:
    """The Gemma 4 assistants in the hub's cache, the likeliest first."""
    cached = [part for part in model.parts if part.startswith("models--")]
    name, found = (cached[-1].rpartition("--")[2] if cached else model.name), []
    fitting = []
    with contextlib.suppress(OSError):  # a local model needs no readable cache
        fitting = [each for each in repositories() if _ASSISTANT.search(each.name)]
    for repository in sorted(fitting, key=lambda r: -likeness(r.name, name)):
        try:
            found.append(repository.find(None, weights=True))
        except (ModelError, OSError):  # a damaged index, or another user's files
            continue
    return [path for path in found if path]
