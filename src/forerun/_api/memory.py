"""Whether a model fits in memory: by itself, and beside the others that are loaded."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from forerun._backends.budget import WORKING_BYTES
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.native.calibration import (
    CalibrationMemory,
    CalibrationPrompts,
    calibration_memory,
    calibration_recipe,
)
from forerun._backends.native.weights import has_packed_q4, weight_bytes
from forerun._backends.protocol import Capabilities
from forerun._errors import ModelError
from forerun._formats.files import shown_bytes
from forerun._ledger import LEDGER, Cache, LedgerEntry
from forerun._models.network import Network
from forerun._settings.options import LoadOptions, Quant, torch_only

MAIN_MEMORY = "cpu", "mps"  # the devices that use it
_UNCALIBRATED: tuple[Quant, ...] = ("q8", "auto")


class Fit(NamedTuple):
    """Some networks, and the memory that they have to fit on the native backend.

    No weight is read. Each remedy is checked as the load that follows it would be.
    """

    networks: Sequence[Network]  # the model, then its draft model
    prompts: CalibrationPrompts
    memory: int

    def shortage(self, name: str, quant: Quant) -> str | None:
        """Why they do not fit, and what would; or None."""
        extras = ["draft head"] * bool(self.networks[0].draft_head)
        extras += ["draft model"] * (len(self.networks) > 1)
        subject = f"{name} with its {' and '.join(extras)}" if extras else name
        problem = self._problem(subject, quant)
        return problem and f"{problem}; {self._remedy(quant)}"

    def shortage_of_draft(self, name: str, quant: Quant) -> str | None:
        """For the draft model of an exported program, with which `quant` is not free to choose."""
        problem = self._problem(f"the draft model {name}", quant)
        return problem and f"{problem}; leave it out, or choose a smaller one"

    def instead_of_torch(self, options: LoadOptions) -> str:
        """The end of a message that offers the native backend, if that would work."""
        if not (quant := self._best_quant()):
            return ""
        unwanted = [option for option in torch_only(options) if not option.startswith("backend")]
        without = f" and without {' or '.join(unwanted)}" if unwanted else ""
        return (
            f", or use the native backend (--backend native --quant {quant}{without}), which needs "
            f"{shown_bytes(self._to_load(quant))} of main memory"
        )

    def _problem(self, subject: str, quant: Quant) -> str | None:
        allowed = f"but this machine allows {shown_bytes(self.memory)}"
        if (needed := self._to_run(quant)) > self.memory:
            return f"{subject} needs {shown_bytes(needed)} of memory with quant {quant}, {allowed}"
        # Where only the 8-bit weights are too much, calibrating is slow but does finish.
        if WORKING_BYTES + self._calibration(quant).held > self.memory:
            needs = shown_bytes(self._to_load(quant))
            return f"{subject} needs {needs} of memory to calibrate quant {quant}, {allowed}"
        return None

    def _remedy(self, quant: Quant) -> str:
        remedies, alone = [], self._replace(networks=self.networks[:1])
        if other := self._best_quant():
            remedies.append(self._use(other))
        if len(self.networks) > 1:
            if alone._to_load(quant) <= self.memory:
                remedies.append("leave out the draft model")
            elif not other and (for_one := alone._best_quant()):
                remedies.append(f"leave out the draft model and {alone._use(for_one)}")
        if self.networks[0].draft_head:
            bare = dataclasses.replace(self.networks[0], draft_head=None)
            if self._replace(networks=[bare, *self.networks[1:]])._to_load(quant) <= self.memory:
                remedies.append("leave out the draft head (--draft-head none)")
        q4 = alone._to_run("q4")
        if not other and q4 <= self.memory < alone._to_load("q4"):
            draft = " and no draft model" if self._to_run("q4") > self.memory else ""
            without = "" if quant == "auto" else " with quant auto"
            remedies.append(
                f"use a 4-bit GGUF file of the model{without}{draft}: as Q4_0 it needs about "
                f"{shown_bytes(q4)}"
            )
        least = shown_bytes(min(q4, *map(alone._to_run, (quant, *_UNCALIBRATED))))
        return (
            ", or ".join(remedies) or f"no quant takes less than {least}, so choose a smaller model"
        )

    def _use(self, quant: Quant) -> str:
        needs = shown_bytes(self._to_load(quant))
        return f"use quant {quant} (--quant {quant}), which needs {needs}"

    def _best_quant(self) -> Quant | None:
        """The most accurate that fits. For a quantised file, q8 is only a wider auto."""
        order: list[Quant] = [*sorted(_UNCALIBRATED, key=self._to_run), "q4"]
        return next((quant for quant in order if self._to_load(quant) <= self.memory), None)

    def _to_run(self, quant: Quant) -> int:
        return WORKING_BYTES + sum(weight_bytes(network, quant) for network in self.networks)

    def _to_load(self, quant: Quant) -> int:
        return max(self._to_run(quant), WORKING_BYTES + self._calibration(quant).total)

    def _calibration(self, quant: Quant) -> CalibrationMemory:
        """The largest that is still to be done; they are done one after another."""
        held = total = 0
        for network in self.networks if quant == "q4" else ():
            if (need := calibration_memory(network)) and not self._spared(network, need):
                held, total = max(held, need.held), max(total, need.total)
        return CalibrationMemory(held, total)

    def _spared(self, network: Network, need: CalibrationMemory) -> bool:
        """Whether it is calibrated already. That takes time to learn, so only if it matters."""
        if WORKING_BYTES + need.total > self.memory:
            with contextlib.suppress(ModelError):  # a model that q4 refuses
                recipe = calibration_recipe(network, self.prompts, choose_instruction_set())
                return has_packed_q4(network, recipe)
        return False


def enter_in_ledger(name: str, capabilities: Capabilities, cache: Cache) -> None:
    if capabilities.device in MAIN_MEMORY:
        LEDGER.record(cache, LedgerEntry(name, capabilities.weight_bytes, capabilities.weights_key))


def crowding(memory: int) -> str | None:
    """A note, if the loaded models together take too much.

    It is no error, since the system reads mapped weights again when a model is next used.
    """
    names, used = LEDGER.names, WORKING_BYTES + LEDGER.used_bytes
    if len(names) < 2 or used <= memory:
        return None
    return (
        f"the loaded models ({', '.join(names)}) take {shown_bytes(used)} together, but this "
        f"machine allows {shown_bytes(memory)}; close one, or they will be slow"
    )
