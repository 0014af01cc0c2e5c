"""A picture that a caller gave."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


class Picture(Protocol):
    digest: bytes  # equal only for pictures with the same pixels
    size: tuple[int, int]  # (width, height), once it is turned upright

    def decode(self) -> "Image":
        """In RGB, as a person sees it. Raises SettingError if it is damaged."""
