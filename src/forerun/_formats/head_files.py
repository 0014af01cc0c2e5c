"""Where a model's draft head may lie, by the names that publishers use."""

import re
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf_names import gguf_heads, is_gguf, likeness
from forerun._formats.hub_cache import repositories

_FOLDER = "MTP"  # in which some publishers keep further copies of a head
_ASSISTANT = re.compile(r"gemma-?4.*[-_.]assistant", re.IGNORECASE)


def heads_beside(model: Path) -> list[Path]:
    """Beside a model's folder or GGUF file, the likeliest first. They may be other models'."""
    model = model.absolute()
    if model.is_dir():
        sibling = Path(f"{model}-assistant")
        return [sibling] if sibling.is_dir() else []
    root = model.parent
    if root.name.lower() in model.name.lower().rpartition("-0000")[0]:
        root = root.parent  # parts often lie in a folder named for their type
    files = [
        f for at in {model.parent, root, root / _FOLDER} for f in at.glob("*") if is_gguf(f.name)
    ]
    names = [str(file.relative_to(root)) for file in files if file != model and file.is_file()]
    heads = gguf_heads(names, str(model.relative_to(root)))
    others = (name for name in names if name not in heads)
    heads += sorted(n for n in others if _ASSISTANT.search(n) or n.startswith(f"{_FOLDER}/"))
    return [root / name for name in heads]


def downloaded_assistants(model: Path) -> list[Path]:
    """The Gemma 4 assistants in the hub's cache, the likeliest first."""
    cached = [part for part in model.parts if part.startswith("models--")]
    name, found = (cached[-1].rpartition("--")[2] if cached else model.name), []
    fitting = [each for each in repositories() if _ASSISTANT.search(each.name)]
    for repository in sorted(fitting, key=lambda r: -likeness(r.name, name)):
        try:
            found.append(repository.find(None, weights=True))
        except ModelError:  # a damaged index
            continue
    return [path for path in found if path]
