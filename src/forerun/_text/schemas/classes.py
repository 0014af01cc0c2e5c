"""The characters that a pattern's classes stand for."""

from functools import cache, lru_cache

from forerun._text.schemas.languages import Ranges, merged, ranges_of, within

# As in ECMAScript, digits and word characters are ASCII, and white space is not.
SHORT_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ranges_of(c for c in map(chr, [*range(9, 14), *range(32, 0x3001)]) if c.isspace()),
}
# The other planes hold no characters, or only private ones.
_ASSIGNED = ((0, 0xD7FF), (0xE000, 0x3FFFF), (0xE0000, 0xE0FFF))


@lru_cache(64)
def named_class(name: str) -> Ranges:
    """A Unicode category, script or property. Empty if there is none of that name."""
    from tokenizers import Regex, pre_tokenizers  # Python's own tables have no scripts

    try:
        others = pre_tokenizers.Split(Regex(rf"\P{{{name}}}+"), "removed")
    except Exception:  # it raises nothing more specific
        return ()
    texts = ("".join(map(chr, range(low, high + 1))) for low, high in _ASSIGNED)
    runs = (run for text in texts for run, _ in others.pre_tokenize_str(text))
    return merged((ord(run[0]), ord(run[-1])) for run in runs)


def in_any_case(ranges: Ranges) -> Ranges:
    cases = _other_cases()
    points = (p for low, high in within(ranges, ((0, max(cases)),)) for p in range(low, high + 1))
    return merged([*ranges, *((cases[p], cases[p]) for p in points if p in cases)])


@cache
def _other_cases() -> dict[int, int]:
    swapped = ((point, chr(point).swapcase()) for point in range(0x1F000))
    return {p: ord(other) for p, other in swapped if len(other) == 1 and ord(other) != p}
