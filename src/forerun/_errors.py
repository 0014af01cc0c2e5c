"""The errors that Forerun raises. Each message names the cause and, if there is one, the remedy."""


class ForerunError(Exception):
    """The base of every error that Forerun raises."""


class ModelError(ForerunError):
    """A model cannot be found, read or run."""


class OutOfMemory(ModelError):
    """Memory ran out. During a step, every request in it gets this, whichever caused it."""


class SettingError(ForerunError, ValueError):
    """An option, a setting or a prompt is not valid."""

    _setting: str | None = None  # not public; see the two functions below


def setting_error(setting: str | None, message: str) -> SettingError:
    """An error that records which setting is at fault, so that a server can name the field."""
    error = SettingError(message)
    error._setting = setting
    return error


def setting_at_fault(error: ForerunError) -> str | None:
    return error._setting if isinstance(error, SettingError) else None


class ContextLengthError(ForerunError, ValueError):
    """A prompt does not fit the context."""

    def __init__(self, message: str, prompt_tokens: int, context: int) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.prompt_tokens, self.context)


class Note(UserWarning):
    """Something that a request asked for has no effect."""
