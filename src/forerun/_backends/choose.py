"""Opens the backend that the options ask for."""

from collections.abc import Sequence

from forerun._backends.native.backend import NativeBackend, start_threads
from forerun._backends.protocol import Backend
from forerun._models.network import Network
from forerun._settings.options import LoadOptions


def open_backends(networks: Sequence[Network], options: LoadOptions) -> list[Backend]:
    """One for each network: a model and its draft model take turns on the same threads."""
    pool = start_threads(options.threads)
    return [NativeBackend(network, options, pool) for network in networks]
