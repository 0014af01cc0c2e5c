"""Vectors in JSON. Python's own encoder is slow for floats, and holds up the engine meanwhile."""

import binascii
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def vector_json(vector: "NDArray[np.float32]", encoding: str = "float") -> str:
    """Each number is exact, whether it is read in 32 bits or in 64."""
    from pydantic_core import to_json  # a job that generates has no need of it

    if encoding == "base64":
        return f'"{binascii.b2a_base64(vector.astype("<f4").tobytes(), newline=False).decode()}"'
    return to_json(vector.tolist()).decode()


def with_json(fields: str, key: str, value: str) -> str:
    """Adds a last key to the text of an object that has some."""
    return f'{fields[:-1]}, "{key}": {value}}}'
