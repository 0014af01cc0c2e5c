"""What the writer of an .onnx or .pte file is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forerun._backends.exported.manifest import Manifest
from forerun._export.weights import Weights
from forerun._models.network import Network


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    target: Path
    network: Network
    weights: Weights
    manifest: Manifest
    start_token: int | None
    include_sampler: bool
    stages_shown: bool
    # Gives a file to fill, which takes this name once all is written; the first asked for, last.
    stand_in: Callable[[Path], Path]
