"""The error that ends an HTTP request, before a dialect gives it a form."""

from collections.abc import Mapping


class ApiError(Exception):
    """`param` names the field at fault, and `code` names the kind of error for programs."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers
