"""The one rule that finds a model's end tokens and turn markers, whatever files it came from."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from tokenizers import AddedToken, Tokenizer

from forerun._text.turn_endings import turn_endings
from forerun._text.vocabulary import BrokenTemplate, Vocabulary

# These end a text in any vocabulary that has them.
KNOWN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<end_of_utterance>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "[e~["),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),
)
# These end a text only as control tokens: to Qwen and Gemma, </s> is a piece of HTML.
_WORDLIKE_ENDS = ("</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]")
# In Harmony and Solar's form of it, a turn is several messages, and ends with one of a pair.
_MESSAGE_END = "<|end|>"
_HARMONIES = (("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>"))

_LONGEST_MARKER = 64
_LONGEST_SOURCE = 1 << 18  # a longer template is never rendered
_MARKER = r"""<<?[^<>\s'"{}]{1,60}>>?|\[/?[A-Za-z]\w{2,60}\]|<\|"\|>"""
_BARRED = r"<[|\uff5c].+[|\uff5c]>"  # no ordinary text looks like this
# Tags are written inside a message, by the model or around a tool's result.
_TAG = r'(?i)think|thought|reason|tool|call|func|arg[s_]|im(g|age)|"|<\|channel>|<channel\|>'
_ROLE = r"(?i)user|human|assistant|system|role|turn"
_UNCLOSED_HTML = ("br", "hr", "li", "p")
_ROLES = ("system", "user", "assistant", "tool")
# What closes a thought or a call is for the output's parser, even where nothing follows it.
_THOUGHT = r"(?i)think|thought|reason"
_CLOSING_TAG = rf"{_THOUGHT}|(/|end|close).*(tool|call)|(tool|call).*(end|close)"
# Some templates close an answer only when the next message comes; the marker's name shows it.
_END_BY_NAME = r"(?i)(?<![a-z])(end_(of_)?(turn|assistant)|(turn|assistant)_end)(?![a-z])"


def settle_markers(
    tokenizer: Tokenizer,
    named: Mapping[str, str],
    ends: Collection[int],
    templates: Mapping[str, str],
    strips_space: Callable[[str], bool] = lambda marker: False,
) -> Vocabulary:
    """A vocabulary with all its end tokens, in which the template's markers are single tokens.

    `ends` are those that the files name. `strips_space` says whether a marker that the tokenizer
    did not know as one takes the white space after it.
    """
    markers = _Markers(tokenizer, named, templates)
    found = markers.ends()
    given = [tokenizer.id_to_token(id) or "" for id in ends]
    # Files may name any token as an end, such as a line break, which has to stay ordinary text.
    control = {*found, *(text for text in given if re.fullmatch(_MARKER, text))}
    changed = []
    for text, special in sorted((markers.written() | dict.fromkeys(control, True)).items()):
        if (old := markers.added.get(text)) is None:
            strips = strips_space(text)
            changed.append(AddedToken(text, special=special, normalized=False, rstrip=strips))
        elif special and not old.special:
            flags = {key: getattr(old, key) for key in ("single_word", "lstrip", "rstrip")}
            changed.append(AddedToken(text, special=True, normalized=old.normalized, **flags))
    if changed:  # each call rebuilds the tokenizer's matcher
        tokenizer.add_tokens(changed)
    ids = {*ends, *_ids(tokenizer, found)} - _message_ends(tokenizer, templates)
    return Vocabulary(tokenizer, named, ids, templates)


def all_end_tokens(vocabulary: Vocabulary, named: Collection[int]) -> set[int]:
    """The vocabulary's, with those that a checkpoint's configs or an export's manifest name."""
    others = {*named} - _message_ends(vocabulary.tokenizer, vocabulary.templates)
    return vocabulary.end_tokens | others


def implied_end_tokens(
    tokenizer: Tokenizer, named: Mapping[str, str], templates: Mapping[str, str]
) -> set[int]:
    """The end tokens that are found even if no file names them."""
    found = _ids(tokenizer, _Markers(tokenizer, named, templates).ends())
    return found - _message_ends(tokenizer, templates)


def _ids(tokenizer: Tokenizer, texts: Collection[str]) -> set[int]:
    return {id for id in map(tokenizer.token_to_id, texts) if id is not None}


def _message_ends(tokenizer: Tokenizer, templates: Mapping[str, str]) -> set[int]:
    """Harmony's <|end|>, which follows a thought as well, and so never ends a turn."""
    id, source = tokenizer.token_to_id(_MESSAGE_END), "".join(templates.values())
    for pair in _HARMONIES:
        if id is not None and None not in map(tokenizer.token_to_id, pair):
            signs = (*pair, "<|channel|>")  # a fine-tune may keep the tokens and drop the format
            if _MESSAGE_END not in source or any(sign in source for sign in signs):
                return {id}
    return set()


class _Markers:
    """Looks up only the few tokens that a list or the template has, never the whole vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, named: Mapping[str, str], templates: Mapping[str, str]
    ) -> None:
        self._tokenizer, self._named = tokenizer, named
        self._sources = [
            source
            for source in templates.values()
            if not isinstance(source, BrokenTemplate) and len(source) <= _LONGEST_SOURCE
        ]
        self.added = {t.content: t for t in tokenizer.get_added_tokens_decoder().values()}
        self._source = "".join(self._sources)
        self._texts = _marker_texts(self._source)
        self._written = [text for text in self._texts if self._is_marker(text)]

    def ends(self) -> set[str]:
        found = {*filter(self._has, KNOWN_ENDS), *filter(self._is_control, _WORDLIKE_ENDS)}
        found |= {text for text in self._written if re.search(_END_BY_NAME, text)}
        if all(text in found or "start" in text for text in self._candidates()):
            return found  # as with ChatML, there is nothing more to find
        for source in self._sources:
            for ending, calling in turn_endings(source, self._named):
                marker = self._last_marker(ending)
                if marker and not re.search(_CLOSING_TAG if calling else _THOUGHT, marker):
                    found.add(marker)
        return found

    def written(self) -> dict[str, bool]:
        """The markers that the templates write, and whether each is a control token."""
        markers = {}
        for text in self._written:
            barred = re.fullmatch(_BARRED, text)
            if re.search(_TAG, text):
                markers[text] = bool(barred) and text not in self.added
            elif barred or re.search(_ROLE, text) or not _is_html(text, self._texts):
                markers[text] = True
        for name, text in self._named.items():
            is_written = name in self._source or text in self._texts
            if is_written and re.fullmatch(_MARKER, text) and self._has(text):
                markers[text] = True
        return markers

    def _candidates(self) -> Iterator[str]:
        yield from self._written
        yield from (text for name, text in self._named.items() if name in self._source)
        yield from (text for text in self.added if text in self._source)

    def _last_marker(self, text: str) -> str | None:
        for start in range(max(len(text) - _LONGEST_MARKER, 0), len(text)):
            end = text[start:]
            if self._is_control(end) or (re.fullmatch(_MARKER, end) and self._is_marker(end)):
                return end
        return None

    def _has(self, text: str) -> bool:
        return self._tokenizer.token_to_id(text) is not None

    def _is_control(self, text: str) -> bool:
        return text in self.added and self.added[text].special

    def _is_marker(self, text: str) -> bool:
        """Whether a token was put into the vocabulary by design, and not learnt from text."""
        if not self._has(text):
            return False
        if text in self.added or re.fullmatch(_BARRED, text):
            return True
        if not any(map(str.isalpha, text)):
            return False
        model = self._tokenizer.model
        # With ignore_merges, or in a model other than BPE, any token is its own only piece.
        return getattr(model, "ignore_merges", True) or len(model.tokenize(text)) != 1


def _marker_texts(source: str) -> set[str]:
    """Whatever in a template has the look of a marker."""
    texts = {*re.findall(_MARKER, source)}
    texts |= {text.replace("<<", "<").replace(">>", ">") for text in texts}
    if re.search(r"""<\|['"{]""", source):  # as in '<|' + message.role + '|>'
        texts |= {f"<|{role}|>" for role in _ROLES}
    return texts


def _is_html(text: str, written: Collection[str]) -> bool:
    """Such as <br>, </code>, or <code> where the template closes it too."""
    tag = re.fullmatch(r"<(/?)([\w:]+)/?>", text)
    return bool(tag and (tag[1] or tag[2] in _UNCLOSED_HTML or f"</{tag[2]}>" in written))
