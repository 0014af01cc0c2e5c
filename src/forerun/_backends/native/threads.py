"""The process's one pool of compute threads."""

from forerun import _native
from forerun._errors import SettingError
from forerun._machine import usable_cores
from forerun._system import after_fork

_pool = _native.Pool()  # it has threads only while some team needs them


def start_threads(threads: int | None, *, yields: bool = False) -> _native.Team:
    try:
        return _native.Team(_pool, threads or usable_cores(), yields)
    except RuntimeError as error:
        raise SettingError(f"cannot start {threads} threads ({error}); ask for fewer") from None


def _replace_pool() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = _native.Pool()


after_fork(_replace_pool)
