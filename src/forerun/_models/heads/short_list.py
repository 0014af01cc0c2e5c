"""Which tokens a head scores, if it was made to score them all."""

from collections.abc import Collection

from forerun._models.network import Network

_LEAST = 32768
_SHARE = 48  # a longer list has one weight for this many that a pass of the model reads


def short_list(network: Network, width: int, wanted: Collection[int]) -> tuple[int, ...]:
    """Tokenizers number their commonest pieces first, so this is the lowest ids, and `wanted`."""
    size = network.config.vocab_size
    read = sum(w.size for w in network.weights if w.use != "table" and not w.experts)
    lowest = min(size, max(_LEAST, read // _SHARE // width))
    return (*range(lowest), *sorted({token for token in wanted if lowest <= token < size}))
