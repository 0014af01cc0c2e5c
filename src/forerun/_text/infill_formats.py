"""How each family marks a gap in a text, for the model to fill in."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class InfillFormat(NamedTuple):
    """A prompt is `prefix` and the text before the gap, `suffix` and the text after, `middle`."""

    prefix: str
    suffix: str
    middle: str
    ends: tuple[str, ...] = ()  # other marks that end the answer, where a vocabulary has them
    repository: str = ""  # before a repository's name
    file: str = ""  # before each file's name
    suffix_first: bool = False  # the prompt then ends with the text before the gap, not `middle`

    @property
    def marks(self) -> frozenset[str]:
        own = (self.prefix, self.suffix, self.middle, self.repository, self.file)
        return frozenset({*own, *self.ends} - {""})


INFILL_FORMATS = (
    # Qwen, CodeGemma and Granite 4
    InfillFormat(
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ends=("<|fim_pad|>", "<|fim_repo|>", "<|file_separator|>", "<|filename|>", "<|reponame|>"),
        repository="<|repo_name|>",
        file="<|file_sep|>",
    ),
    # StarCoder and Granite 3
    InfillFormat(
        *("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ends=("<fim_pad>", "<filename>", "<reponame>"),
        repository="<repo_name>",
        file="<file_sep>",
    ),
    # SantaCoder
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<fim-pad>", "<fim-repo>")),
    # Code Llama
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
    InfillFormat("<PRE>", "<SUF>", "<MID>", ("<EOT>", "<PAD>", "<REPO>")),
    # Codestral
    InfillFormat("[PREFIX]", "[SUFFIX]", "[MIDDLE]", suffix_first=True),
    # DeepSeek
    InfillFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<|EOT|>",)),
    # GLM
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    # Falcon-H1
    InfillFormat("<|prefix|>", "<|suffix|>", "<|middle|>"),
    # PLaMo
    InfillFormat(
        *("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
        file="<|plamo:file_separator|>",
    ),
)


def infill_format(named: Mapping[str, str], has: Callable[[str], bool]) -> InfillFormat | None:
    """With only the marks that the vocabulary `has`. A model's files may name their own."""
    own = InfillFormat(
        named.get("prefix_token", ""),
        named.get("suffix_token", ""),
        named.get("middle_token", ""),
        (named.get("fim_pad_token", ""),),
        named.get("fim_repo_token", ""),
        named.get("fim_sep_token", ""),
    )
    for format in (*INFILL_FORMATS, own):
        if all(mark and has(mark) for mark in (format.prefix, format.suffix, format.middle)):
            return format._replace(
                ends=tuple(mark for mark in (*format.ends, *own.ends) if mark and has(mark)),
                repository=next(filter(has, filter(None, (own.repository, format.repository))), ""),
                file=next(filter(has, filter(None, (own.file, format.file))), ""),
            )
    return None
