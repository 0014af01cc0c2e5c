"""The ways to write the numbers in a range. llguidance's own have no exponents, and 64 bits."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from forerun._text.schemas.languages import NO_TEXT, Language, Not, both, chain, either, words
from forerun._text.schemas.regexes import whole

_INTEGER = r"(0|[1-9]\d*)"
_FRACTION = r"(\.\d+)?"
_EXPONENT = r"[eE][+-]?\d{1,3}"
_UNSIGNED = f"{_INTEGER}{_FRACTION}({_EXPONENT})?"
# Beside a bound, an exponent follows a single digit. No pattern could compare the other forms.
_COMPARABLE = f"{_INTEGER}{_FRACTION}|[1-9]{_FRACTION}{_EXPONENT}"
_ZERO = rf"0(\.0+)?({_EXPONENT})?"


class Bound(NamedTuple):
    value: Decimal
    included: bool


def decimal(number: float) -> Decimal:
    return Decimal(repr(number))


@lru_cache(1024)
def between(low: Bound | None, high: Bound | None, integer: bool) -> Language:
    if integer:
        if low:
            low = Bound(Decimal(math.ceil(low[0]) if low[1] else math.floor(low[0]) + 1), True)
        if high:
            high = Bound(Decimal(math.floor(high[0]) if high[1] else math.ceil(high[0]) - 1), True)
    if low and high and (low.value, not low.included) >= (high.value, high.included):
        return NO_TEXT
    if not low and not high:
        return whole("-?" + (_INTEGER if integer else _UNSIGNED))
    mirrored = [bound and Bound(bound.value.copy_negate(), bound.included) for bound in (high, low)]
    negative = _unsigned(mirrored[0], mirrored[1], integer)
    if integer and low and low.value == 0:
        negative = NO_TEXT  # a model that wants -5 would be left with -0
    return either(_unsigned(low, high, integer), chain(words("-"), negative))


def equal_to(number: float) -> Language:
    """A float stands for a number of any spelling, and an int for an integer."""
    if isinstance(number, int):
        return words(str(number))
    return between(Bound(decimal(number), True), Bound(decimal(number), True), False)


def multiples(step: Fraction) -> Language | None:
    """Matches the multiples among numbers, if a few last digits tell, as for 5 or 0.25."""
    size = len(str(step.numerator)) - len(str(step.denominator))
    period = next((n for n in range(size - 1, size + 4) if Fraction(10) ** n % step == 0), None)
    if period is None or Fraction(10) ** period > 200 * step:
        return None
    options, places = [], max(-period, 0)  # so many decimals may be any
    for count in range(int(Fraction(10) ** period / step)):
        rest = Decimal(count * step.numerator) / step.denominator
        before, _, after = f"{rest:f}".partition(".")
        before = rf"(\d+{before.zfill(period)}|{before})" if period > 0 else r"\d+"
        after = after[places:].rstrip("0")
        fraction = rf"\.\d{{{places}}}{after}0*" if after else rf"(\.\d{{0,{places}}}0*)?"
        options.append(before + fraction)
    return whole(f"-?({'|'.join(options)})")


def _unsigned(low: Bound | None, high: Bound | None, integer: bool) -> Language:
    if high and (high.value, high.included) <= (Decimal(0), False):
        return NO_TEXT
    if high and high.value == 0:
        return whole("0" if integer else _ZERO)
    is_compared = high or (low and low.value > 0)
    parts = [whole(_INTEGER if integer else _COMPARABLE if is_compared else _UNSIGNED)]
    if low and low.value > 0:
        parts.append(whole(_above(low.value, low.included, integer)))
    elif low and low.value == 0 and not low.included:
        parts.append(Not(whole(_ZERO)))
    if high:
        parts.append(Not(whole(_above(high.value, not high.included, integer))))
    return both(*parts)


def _above(bound: Decimal, or_equal: bool, integer: bool) -> str:
    """Matches those comparable numbers that exceed a positive bound, among other texts."""
    before, _, after = f"{bound:f}".partition(".")
    if integer:
        return _greater_integers(before) + (f"|{before}" if or_equal else "")
    plain = _greater_decimals(before, after, or_equal)
    digits, power = "".join(map(str, bound.as_tuple().digits)), bound.adjusted()
    size = str(abs(power))
    if power >= 0:
        same = rf"\+?0*{size}" if power else "[+-]?0+"
        greater = rf"\+?0*({_greater_integers(size)})"
    else:
        same = f"-0*{size}"
        greater = rf"\+?\d+|-(?!0*({size}|{_greater_integers(size)})$)\d+"
    leading = _greater_decimals(digits[0], digits[1:], or_equal)
    return rf"{plain}|({leading})[eE]{same}|[\d.]+[eE]({greater})"


def _greater_integers(digits: str) -> str:
    """Zeros at the end are taken together, since the largest float has hundreds."""
    size, head = len(digits), digits.rstrip("0")
    options = [rf"[1-9]\d{{{size},}}"]
    options += [
        rf"{head[:at]}[{int(digit) + 1}-9]\d{{{size - at - 1}}}"
        for at, digit in enumerate(head)
        if digit != "9"
    ]
    if zeros := size - len(head):
        options.append(rf"{head}(?!0{{{zeros}}})\d{{{zeros}}}")
    return "|".join(options)


def _greater_decimals(before: str, after: str, or_equal: bool) -> str:
    after = after.rstrip("0")
    head = after.lstrip("0")
    zeros = len(after) - len(head)
    options = [
        f"0{{{zeros}}}{head[:at]}[{int(digit) + 1}-9]"
        for at, digit in enumerate(head)
        if digit != "9"
    ]
    options += [f"0{{0,{zeros - 1}}}[1-9]"] if zeros else []
    options.append(f"0{{{zeros}}}{head}" + ("" if or_equal else "0*[1-9]"))
    fraction = rf"(\.({'|'.join(options)})\d*)" + ("?" if or_equal and not after else "")
    return f"({_greater_integers(before)}){_FRACTION}|{before}{fraction}"
