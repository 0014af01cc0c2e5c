"""Powers and logarithms with the same bits everywhere.

`**` and `math.log` call the system's maths library, and each rounds in its own way. `math.sqrt`
is safe, since IEEE 754 fixes its result.
"""

import decimal
import functools

_DIGITS = decimal.Context(25, decimal.ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


def log(x: float) -> float:
    return float(_log(x))


@functools.lru_cache(1024)  # each layer asks for the same frequencies
def power(base: float, exponent: float) -> float:
    return float(_DIGITS.exp(_DIGITS.multiply(_log(base), decimal.Decimal.from_float(exponent))))


@functools.lru_cache(16)
def _log(x: float) -> decimal.Decimal:
    return _DIGITS.ln(decimal.Decimal.from_float(x))
