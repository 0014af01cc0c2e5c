"""How sources are spelt, and the shorter names that they go by. Nothing here reads the disk."""

import re
from typing import Literal, NamedTuple

from forerun._errors import ModelError
from forerun._formats.gguf_names import is_gguf, split_type, unsplit

Kind = Literal["model", "adapter", "mmproj"]  # what a source is named as
Program = Literal["ollama", "lmstudio", "llama.cpp"]
# Each is also the prefix of its models' sources.
PROGRAMS: dict[Program, str] = {
    "ollama": "ollama",
    "lmstudio": "LM Studio",
    "llama.cpp": "llama.cpp",
}
PROGRAM_ENDINGS = (".onnx", ".pte")
FILE_ENDINGS = (".gguf", ".safetensors", ".json", *PROGRAM_ENDINGS)
ADAPTER_CONFIG = "adapter_config.json"  # which marks a folder of PEFT's
LATEST = "latest"  # ollama's default tag

_WORD = r"\w[\w.-]*"
_REVISION = rf"{_WORD}(?:/{_WORD})*"
_HOST = re.compile(rf"(?:hf|huggingface)\.co/(?={_WORD}/\w)", re.ASCII | re.IGNORECASE)
_HUB_NAME = re.compile(
    rf"(?P<name>{_WORD}(?:/{_WORD})?)(?:@(?P<revision>{_REVISION}))?(?::(?P<file>.+))?", re.ASCII
)
_REVISION_LAST = re.compile(rf"([^@:]+)(:.+)(@{_REVISION})(?<!\.gguf)", re.ASCII | re.IGNORECASE)


class HubName(NamedTuple):
    name: str  # of the repository
    selector: str | None = None  # a GGUF file, or its type
    revision: str | None = None  # a commit, a tag or a branch; None follows the main branch

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.name + revision + (f":{self.selector}" if self.selector else "")


def has_drive(text: str) -> bool:
    """Like C:\\models or C:/models, which would pass for a name and a file in it."""
    return bool(re.match(r"[A-Za-z]:[/\\]", text))


def parse_hub_name(source: str) -> HubName | None:
    if has_drive(source):
        return None
    if host := _HOST.match(source):
        source = source[host.end() :].removesuffix(f":{LATEST}")
    if swapped := _REVISION_LAST.fullmatch(source):
        source = swapped.expand(r"\1\3\2")
    match = _HUB_NAME.fullmatch(source)
    # The cache writes a name's slash as "--", so the hub allows no "--" in a name.
    if not match or match["name"].lower().endswith(FILE_ENDINGS) or "--" in match["name"]:
        return None
    return HubName(match["name"], match["file"], match["revision"])


def hub_name(source: str) -> HubName:
    """For a source that is no path, and no other program's model."""
    if re.match("https?://", source):
        page = re.match(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", source)
        raise ModelError(
            f"{source} is a URL; give a path, or a Hugging Face name such as "
            + (page[1] if page else "owner/model")
        )
    if not (parsed := parse_hub_name(source)):
        raise ModelError(
            f"there is no file or folder {source}; give a path that exists, or a Hugging Face "
            "name such as owner/model"
        )
    return parsed


def names_the_hub(source: str) -> bool:
    """Whether it begins with hf.co/, as ollama and model pages write it."""
    return bool(_HOST.match(source))


def program_of(source: str) -> Program | None:
    """The other program in whose store this source lies."""
    return next((each for each in PROGRAMS if source.lower().startswith(f"{each}:")), None)


def split_tag(name: str) -> tuple[str, str]:
    """An ollama name and its tag. A host may have a port."""
    model, colon, tag = name.rpartition(":")
    return (model, tag) if colon and "/" not in tag else (name, LATEST)


class Names(NamedTuple):
    """In lower case."""

    exact: set[str]  # as its publisher wrote them
    loose: set[str]  # without -GGUF or the file's type; an exact name of another model wins


def names_of(source: str) -> Names:
    """For any source but a path."""
    source, program = source.lower(), program_of(source)
    rest = source.partition(":")[2] if program else source
    if program == "ollama":
        name, tag = split_tag(rest)
        names = _of_repository(name, {tag})
        return Names({source, f"ollama:{name}:{tag}", *names.exact}, names.loose)
    if program:
        name, _, file = rest.rpartition(":")
    elif parsed := parse_hub_name(source):
        name, file = parsed.name, parsed.selector or ""
    else:
        return Names({source}, set())
    own = file_names(file) if is_gguf(file) else Names(set(), set())
    selectors = {file, unsplit(file), *_types(file)} - {""}
    names = _of_repository(name, selectors) if name else Names(set(), set())
    if name and not program:
        names.exact.update(f"hf.co/{each}" for each in tuple(names.exact) if "/" in each)
    return Names({source, *names.exact, *own.exact}, names.loose | own.loose)


def file_names(file: str) -> Names:
    """For a model's file or folder."""
    base = file.rpartition("/")[2].lower()
    if not is_gguf(base):
        return Names({base, re.sub(r"\.(onnx|pte)$", "", base)}, set())
    whole, model = unsplit(base), split_type(unsplit(base))[0]
    loose = {model, *(f"{model}:{type}" for type in _types(base))}
    return Names({base, whole, whole.removesuffix(".gguf")}, loose)


def _types(file: str) -> set[str]:
    """Q4_K_M also finds UD-Q4_K_M."""
    type = split_type(unsplit(file))[1]
    return {type, type.removeprefix("ud-")} if type else set()


def _of_repository(name: str, selectors: set[str]) -> Names:
    def spellings(*names: str) -> set[str]:
        return {*names, *(f"{name}:{selector}" for name in names for selector in selectors)}

    model = name.rpartition("/")[2]
    return Names(spellings(name, model), spellings(re.sub(r"[-_.]gguf$", "", model)))
