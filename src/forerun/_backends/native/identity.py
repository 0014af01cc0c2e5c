"""What decides the bits of a page or a recurrent state, apart from the text."""

import functools
import hashlib
from pathlib import Path

import forerun
from forerun import _native
from forerun._backends.native.weights import PackedWeights
from forerun._models.network import Network, files_of
from forerun._settings.options import KvFormat


def cache_identity(network: Network, weights: PackedWeights, isa: str, kv_cache: KvFormat) -> str:
    """The context is left out. Where it changes a rope or a window, the layers show that."""
    arithmetic = forerun.__version__, _build(), isa, kv_cache
    shape = network.config, network.layers, network.cache_groups, network.state_size
    used, head_layers = list(network.weights), None
    if (head := network.draft_head) and head.has_cache:  # other heads leave no trace in a page
        used, head_layers = [*used, *head.weights], head.layers
    used += network.vision.weights if network.vision else ()
    formats = [(weight.recipe, weights.formats.get(weight)) for weight in used]
    files = [file.version for file in files_of(used)]
    facts = arithmetic, shape, head_layers, network.vision, files, formats, weights.recipes
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache  # an upgrade does not change the code that is running
def _build() -> list[bytes]:
    """The kernels, and the code of the forward pass. Many commits share one version number."""
    package = Path(forerun.__file__).parent
    sources = [*package.glob("_models/**/*.py"), *package.glob("_backends/native/*.py")]
    paths = Path(_native.__file__), *sorted(sources)
    return [hashlib.sha256(path.read_bytes()).digest() for path in paths]
