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
    # Returns a temporary file to write in place of this path; ask for the target's first. Once the
    # export is complete, these files are renamed.
    stand_in: Callable[[Path], Path]
