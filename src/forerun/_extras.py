"""Importing what only an extra installs, and keeping it quiet."""

import contextlib
import importlib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, Any

from forerun._errors import ForerunError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` starts the error message: "<purpose> needs <package>"."""
    try:
        with hushed():
            return importlib.import_module(module)
    except (ImportError, OSError) as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        problem = "is not installed" if absent else f"cannot be imported ({error})"
        raise ForerunError(
            f"{purpose} needs {package}, which {problem}; install it with "
            f'`pip install "forerun[{extra}]"`'
        ) from None


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Silences warnings, which these libraries mean for each other's developers."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def diverted_stderr() -> Iterator[IO[bytes]]:
    """Redirects the process's standard error, C++ output included, to the file that it yields."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)
