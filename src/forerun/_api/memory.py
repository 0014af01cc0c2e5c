"""Whether a model fits in memory: by itself, and beside the others that are loaded."""

from collections.abc import Sequence

from forerun._backends.native.weights import weight_bytes
from forerun._backends.protocol import Capabilities
from forerun._cache.pool import PagePool
from forerun._formats.files import shown_bytes
from forerun._ledger import LEDGER, LedgerEntry
from forerun._models.network import Network
from forerun._settings.options import Quant

# The interpreter, the tokenizer, a pass's buffers and the first pages of the KV cache.
_WORKING_BYTES = 128 << 20
_SMALLER: tuple[Quant, ...] = ("q8", "q4")  # the more accurate first


def shortage(name: str, networks: Sequence[Network], quant: Quant, memory: int) -> str | None:
    """Why a model and its draft model do not fit the native backend, and what would; or None.

    No weight is read.
    """

    def needed(quant: Quant, networks: Sequence[Network] = networks) -> int:
        return _WORKING_BYTES + sum(weight_bytes(network, quant) for network in networks)

    if needed(quant) <= memory:
        return None
    remedies = [
        f"use quant {other} (--quant {other}), which needs {shown_bytes(needed(other))}"
        for other in _SMALLER
        if needed(other) <= memory
    ][:1]
    if needed(quant, networks[:1]) <= memory:
        remedies.append("leave out the draft model")
    least = shown_bytes(min(needed(other) for other in (quant, *_SMALLER)))
    remedy = (
        ", or ".join(remedies) or f"no quant takes less than {least}, so choose a smaller model"
    )
    subject = f"{name} with its draft model" if len(networks) > 1 else name
    return (
        f"{subject} needs {shown_bytes(needed(quant))} of memory with quant {quant}, "
        f"but this machine allows {shown_bytes(memory)}; {remedy}"
    )


def enter_in_ledger(name: str, capabilities: Capabilities, pool: PagePool) -> None:
    if capabilities.device == "cpu":
        LEDGER.record(pool, LedgerEntry(name, capabilities.weight_bytes, capabilities.weights_key))


def crowding(memory: int) -> str | None:
    """A note, if the loaded models together take too much.

    It is no error, since the system reads mapped weights again when a model is next used.
    """
    names, used = LEDGER.names, _WORKING_BYTES + LEDGER.used_bytes
    if len(names) < 2 or used <= memory:
        return None
    return (
        f"the loaded models ({', '.join(names)}) take {shown_bytes(used)} together, but this "
        f"machine allows {shown_bytes(memory)}; close one, or they will be slow"
    )
