"""The errors that Forerun raises. Each message names the cause and, if there is one, the remedy."""


class ForerunError(Exception):
    """The base of every error that Forerun raises."""


class ModelError(ForerunError):
    """A model cannot be found, read or run."""


class SettingError(ForerunError, ValueError):
    """An option, a setting or a prompt is not valid."""


class ContextLengthError(ForerunError, ValueError):
    """A prompt does not fit the context."""

    def __init__(self, message: str, prompt_tokens: int, context: int) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.prompt_tokens, self.context)
