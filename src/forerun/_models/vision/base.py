"""What the rest of the package needs of any family's picture encoder."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from forerun._models.encoder import Runner
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image


class PictureLayout(NamedTuple):
    text: str  # stands for the picture in a prompt, with `Markers.row` once for each of its rows
    # For a multimodal rope: (height, width). Its rows are one run, which goes along each line.
    grid: tuple[int, int] | None = None


class Markers(NamedTuple):
    picture: str  # what a chat template writes for a picture, and its layout's text replaces
    row: str
    row_id: int | None = None  # the token that a picture's rows get, if not `row`'s own


class Vision(Protocol):
    """A frozen dataclass, whose repr shows all that decides its results apart from the weights."""

    @property
    def weights(self) -> tuple[Weight, ...]: ...

    @property
    def markers(self) -> Markers: ...

    @property
    def bidirectional(self) -> bool:
        """Whether, in the language model, a row sees the later rows of its run."""

    @property
    def deepstack(self) -> int:
        """How many of the language model's first layers get more of the picture added."""

    def layout(self, width: int, height: int) -> PictureLayout:
        """For a picture of this many pixels. It needs neither NumPy nor Pillow."""

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        """(rows, hidden_size * (1 + deepstack)), from an RGB image."""
