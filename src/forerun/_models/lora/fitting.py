"""Finds the network's matrix for each of an adapter's modules, and arranges the factors like it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forerun._errors import ModelError
from forerun._formats.tensors import StoredTensor, to_floats
from forerun._models.adapter import Adapter, LowRank
from forerun._models.blocks.base import WeightSpec
from forerun._models.checkpoint import Checkpoint
from forerun._models.families import all_families
from forerun._models.family import GGUF_FUSED_QKV, Family
from forerun._models.finder import Finder
from forerun._models.lora.head_order import reorder_heads
from forerun._models.lora.stored import Factors, StoredAdapter, require_matrix, unsupported
from forerun._models.network import files_of
from forerun._models.weight import Weight

# What a module belongs to, if its name matches.
_OTHER_PARTS = {
    "experts": r"experts|_exps",
    "the vision tower": r"vision|visual|multi_modal|connector",
    "the audio tower": r"audio",
}


def fit(stored: StoredAdapter, checkpoint: Checkpoint, name: str | None, source: str) -> Adapter:
    network, fitter = checkpoint.network, _Fitter(stored, checkpoint.family)
    head = network.specs[network.embedding]._replace(role="head")
    specs = {
        each.weight: network.specs[each.weight] for stack in network.stacks for each in stack
    } | {network.head.weight: head}
    linears = {weight: term for weight, spec in specs.items() if (term := fitter.linear(spec))}
    reorder_heads(linears, network.blocks, tiled=stored.architecture is not None)
    embedding = fitter.embedding(network.embedding)
    fitter.require_all_used(network.specs)
    copies = fitter.copies({"embedding": network.embedding, "head": network.head.weight})
    if not (linears or embedding):
        raise fitter.misfit("it changes none of the model's matrices")

    adapter = Adapter(
        name=name, source=source, key=b"", linears=linears, embedding=embedding, copies=copies
    )
    facts = (
        [file.version for file in files_of(adapter.weights)],
        [weight.recipe for weight in adapter.weights],
        [factors.scale for factors in stored.modules.values()],
    )
    return replace(adapter, key=hashlib.sha256(repr(facts).encode()).digest())


class _Fitter:
    def __init__(self, stored: StoredAdapter, family: Family) -> None:
        self._stored, self._family = stored, family
        self._is_gguf = stored.architecture is not None
        self._used: dict[str, Weight] = {}  # each module's A, which a fused tensor's parts share
        if self._is_gguf and stored.architecture != family.gguf.architecture:
            raise self.misfit(f"it is for the architecture {stored.architecture!r}")
        if self._is_gguf and family.hf.transposed:
            what = f"factors that llama.cpp's converter transposes for a {family.name} model"
            raise unsupported(stored.path, what, "use the PEFT folder that it was made from")
        self._tables = _name_tables(family, self._is_gguf)

    def linear(self, spec: WeightSpec) -> LowRank | None:
        if not (module := self._module(spec.role, spec.layer)):
            return None
        a, b, scale = self._stored.modules[module]
        fused = {
            role: rows
            for role, rows in (spec.siblings or {spec.role: spec.shape[0]}).items()
            if self._module(role, spec.layer) == module
        }
        rank = b.shape[1]
        self._require_shape(a, (rank, spec.shape[1]))
        self._require_shape(b, (sum(fused.values()), rank))
        finder = Finder(
            self._stored.path,
            {"b.weight": b},
            [dict.fromkeys(fused, "b")],
            interleaved=self._is_gguf and self._family.gguf.interleaved,
        )
        rows = finder.weight(spec._replace(shape=(spec.shape[0], rank), siblings=fused))
        return LowRank(self._used.setdefault(module, Weight(module, a, a.shape)), rows, scale)

    def embedding(self, table: Weight) -> LowRank | None:
        if not (module := self._module("embedding", None)):
            return None
        a, b, scale = self._stored.modules[module]
        (tokens, width), rank = table.shape, b.shape[1]
        self._require_shape(a, (tokens, rank) if self._is_gguf else (rank, tokens))
        self._require_shape(b, (width, rank))
        self._used[module] = Weight(module, a, (tokens, rank), transposed=not self._is_gguf)
        return LowRank(self._used[module], Weight(module, b, b.shape), scale)

    def copies(self, matrices: Mapping[str, Weight]) -> tuple[tuple[Weight, Weight], ...]:
        """PEFT saves the base's embedding and head with an adapter that touches either."""
        own = {name: matrices[role] for role in matrices for name in self._names(role, None)}
        pairs = []
        for module, copy in self._stored.copies.items():
            if module not in own:
                raise unsupported(self._stored.path, f"a fully trained tensor ({copy.name})")
            require_matrix(copy)
            if copy.shape[0] != own[module].shape[0] and copy.shape[1] == own[module].shape[1]:
                what = f"a vocabulary of {copy.shape[0]:,} tokens instead of the model's"
                raise unsupported(self._stored.path, f"{what} ({copy.name})")
            self._require_shape(copy, own[module].shape)
            pairs.append((Weight(module, copy, copy.shape), own[module]))
        return tuple(pairs)

    def require_all_used(self, specs: Mapping[Weight, WeightSpec]) -> None:
        for module, factors in self._stored.modules.items():
            if module in self._used or _is_untrained(factors):
                continue
            name = factors.a.name
            for part, pattern in _OTHER_PARTS.items():
                if re.search(pattern, module):
                    raise unsupported(self._stored.path, f"an adapter on {part} ({name})")
            if any(module in self._names(spec.role, spec.layer) for spec in specs.values()):
                raise unsupported(self._stored.path, f"an adapter on no linear layer ({name})")
            raise self.misfit(f"the model has no matrix for its tensor {name}")

    def misfit(self, why: str) -> ModelError:
        base = self._stored.trained_on
        return ModelError(
            f"the adapter {self._stored.path} does not fit this {self._family.name} model: {why}; "
            f"load it with the model that it was trained on{f', {base!r}' if base else ''}"
        )

    def _names(self, role: str, layer: int | None) -> list[str]:
        return [table[role].format(layer) for table in self._tables if role in table]

    def _module(self, role: str, layer: int | None) -> str | None:
        return next(filter(self._stored.modules.__contains__, self._names(role, layer)), None)

    def _require_shape(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            found = f"its tensor {tensor.name} has shape {list(tensor.shape)}"
            raise self.misfit(f"{found}, but the model calls for {list(shape)}")


def _name_tables(family: Family, is_gguf: bool) -> Sequence[Mapping[str, str]]:
    if is_gguf:
        return family.gguf.tensors, *family.gguf.other_tensors, GGUF_FUSED_QKV
    # A GGUF base may have been any of the families that are written as its architecture.
    kin = (each for each in all_families() if each.gguf.architecture == family.gguf.architecture)
    forms = [each.hf for each in (family, *kin)]
    return {"head": "lm_head"}, *(t for form in forms for t in (form.tensors, *form.other_tensors))


def _is_untrained(factors: Factors) -> bool:
    """One factor starts as zeros, and stays so in a part that training never ran.

    That is usual for a vision tower whose modules have the same names as the language model's.
    """
    return any(
        not to_floats(each.read(0, each.shape[0]), each.type).any()
        for each in (factors.b, factors.a)
    )
