"""What the names of GGUF files say: which parts belong together, and which type they hold."""

import itertools
import re
from collections.abc import Collection, Iterable

_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE | re.ASCII)
_TYPE = re.compile(r"[-._]((?:i?q\d|b?f16|f32)\w*)\.gguf$", re.IGNORECASE)
_NAMED_TYPE = re.compile(
    r"[-._]((?:ud-)?(?:[it]?q\d|b?fp?16|fp?32|(?:mx|nv)fp4)\w*)\.gguf$", re.IGNORECASE
)


def part_names(name: str) -> list[str]:
    """The names of all the parts of this file's model. If it is not split, only its own name."""
    match = _PART.search(name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem, count, ending = name[: match.start()], match[2], match[3]
    return [f"{stem}-{number:05}-of-{count}{ending}" for number in range(1, int(count) + 1)]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_mmproj(name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    return is_gguf(base) and "mmproj" in base and not base.startswith(".")


def gguf_models(names: Collection[str], selector: str | None = None) -> list[str]:
    """The first part of each model that matches `selector`: a file name, or a type like Q4_K_M."""
    firsts = {part_names(name)[0] for name in names if _holds_weights(name)}
    if selector and is_mmproj(selector):
        return [selector] if selector in names else []
    if selector and (first := part_names(selector)[0]) in firsts:
        return [first]  # only in this way can a draft head be named
    models = sorted(name for name in firsts if not _is_head(name))
    if selector is None:
        return models
    ending = re.compile(rf"(^|[-._/]){re.escape(selector)}(\.gguf)?$", re.IGNORECASE)
    return [model for model in models if ending.search(model) or ending.search(unsplit(model))]


def named_models(names: Collection[str]) -> dict[str, str]:
    """The first part of each model, by the name that selects it: as one file, if that is clear."""
    return {
        unsplit(first) if gguf_models(names, unsplit(first)) == [first] else first: first
        for first in distinct_models(names)
    }


def split_type(name: str) -> tuple[str, str | None]:
    """A file's name without its ending and its type, and that type."""
    match = _NAMED_TYPE.search(name)
    return (name[: match.start()], match[1]) if match else (name.rpartition(".")[0], None)


def distinct_models(
    names: Collection[str], selector: str | None = None, held: Collection[str] = ()
) -> list[str]:
    """As `gguf_models`, with one choice for a model that is there both whole and split.

    That is a complete one; then one whose files are `held` already; then the one in fewest parts.
    """

    def preference(model: str) -> tuple[bool, bool, int]:
        parts = set(part_names(model))
        return not parts.issubset(names), not parts.issubset(held), len(parts)

    chosen: dict[str, str] = {}
    for model in sorted(gguf_models(names, selector), key=preference):
        *folders, base = unsplit(model).lower().split("/")
        if folders and folders[-1] in base:  # parts often lie in a folder named for their type
            folders.pop()
        chosen.setdefault("/".join([*folders, base]), model)
    if selector:  # Q4_K_M means UD-Q4_K_M only where there is no plain one
        plain = {
            key: key.replace(f"-ud-{selector.lower()}", f"-{selector.lower()}") for key in chosen
        }
        return sorted(
            chosen[key] for key in chosen if plain[key] == key or plain[key] not in chosen
        )
    return sorted(chosen.values())


def gguf_heads(names: Iterable[str], model: str = "") -> list[str]:
    """The files of draft heads, the likeliest for this model first."""
    type = _TYPE.search(unsplit(model))

    def rank(head: str) -> tuple[int, int, bool, bool, str]:
        own = _TYPE.search(head)
        stem = _TYPE.sub("", head.rpartition("/")[2].lower()).removeprefix("mtp-")
        alike = likeness(stem.removesuffix(".gguf"), _TYPE.sub("", unsplit(model)))
        same = bool(own and type and own[1].lower() == type[1].lower())
        return -alike, head.count("/"), not same, not (own and own[1][0] in "qQ"), head

    return sorted((name for name in names if _holds_weights(name) and _is_head(name)), key=rank)


def likeness(one: str, other: str) -> int:
    """How many words two names begin with in common, apart from their folders."""
    words = [re.split(r"[-_.]", name.rpartition("/")[2].lower()) for name in (one, other)]
    pairs = zip(*words, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def unsplit(name: str) -> str:
    """The name that the model would have as one file."""
    return _PART.sub(r"\3", name)


def _is_head(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith("mtp-")


def _holds_weights(name: str) -> bool:
    # Beside models lie image projectors, importance matrices and macOS's ._ attribute files.
    base = name.rpartition("/")[2].lower()
    is_matrix = re.search(r"(^|[-._])imatrix\.gguf$", base) and not re.search(r"q\d|f16", base)
    return is_gguf(base) and "mmproj" not in base and not is_matrix and not base.startswith(".")
