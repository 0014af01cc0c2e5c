"""Importing what only an extra installs."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from forerun._errors import ForerunError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` completes "... needs"."""
    try:
        with hushed():
            return importlib.import_module(module)
    except (ImportError, OSError) as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        problem = "is not installed" if absent else f"cannot be imported ({error})"
        raise ForerunError(
            f"{purpose} needs {package}, which {problem}; install it with "
            f"`pip install 'forerun[{extra}]'`"
        ) from None


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Without the warnings that these libraries address to each other's developers."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
