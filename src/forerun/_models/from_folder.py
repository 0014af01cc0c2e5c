"""A checkpoint from a folder of safetensors files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from forerun._formats.files import read_json
from forerun._formats.safetensors import read_folder
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor, to_floats
from forerun._models.architecture import Architecture
from forerun._models.blueprint import Blueprint
from forerun._models.checkpoint import Checkpoint, sampling_defaults
from forerun._models.config import Config
from forerun._models.finder import Finder
from forerun._models.from_config import blueprint_from_folder
from forerun._models.network import Network

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Where a file may keep the model's body -> where its head is then.
_PLACES = {
    "model.": "lm_head",
    "transformer.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
    "": "lm_head",
}
# Constants that older versions of transformers saved with the weights.
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_ROWS_COMPARED = 16


def open_folder(folder: Path, context: int | None) -> Checkpoint:
    blueprint = blueprint_from_folder(folder)
    network = _network(folder, blueprint, blueprint.architecture(context))
    path = folder / "generation_config.json"
    generation = Config(path, read_json(path, optional=True))
    sampling = sampling_defaults(generation, {key: key for key in _SAMPLING_KEYS})
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    ends = blueprint.config.token_ids("eos_token_id") | generation.token_ids("eos_token_id")
    return Checkpoint(network, folder, frozenset(ends), sampling)


def _network(folder: Path, blueprint: Blueprint, a: Architecture) -> Network:
    family, tensors = blueprint.family, read_folder(folder)
    table = f"{family.tensors['embedding']}.weight"
    prefix = next((prefix for prefix in _PLACES if prefix + table in tensors), "model.")
    names = {role: prefix + name for role, name in family.tensors.items()}
    names["head"] = _PLACES[prefix]
    if f"{names['query'].format(a.layers)}.weight" in tensors:
        raise blueprint.config.invalid("num_hidden_layers", "the number of layers in the weights")
    if a.tied_head and _differ(tensors, prefix + table, f"{names['head']}.weight"):
        a = replace(a, tied_head=False)  # a fine-tune that trained its head apart

    # Other parts, such as an image encoder, have no bearing on text.
    ours = (names["query"].partition("{}")[0], f"{names['head']}.bias")
    must_use = [name for name in tensors if name.startswith(ours) and not name.endswith(_BUFFERS)]
    finder = Finder(
        a, folder, tensors, names, transposed=family.transposed, gain_addend=family.gain_addend
    )
    return finder.network(must_use)


def _differ(tensors: Mapping[str, StoredTensor], *names: str) -> bool:
    """Whether two matrices are both there and are not copies, going by rows from all over."""
    one, other = map(tensors.get, names)
    if not one or not other or len(one.shape) != 2:
        return False
    if one.shape != other.shape or not {one.type, other.type} <= {*FLOAT_TYPES}:
        return True
    rows = range(one.shape[0] - 1, -1, -max(1, one.shape[0] // _ROWS_COMPARED))
    ones, others = (b"".join(t.read(row, row + 1) for row in rows) for t in (one, other))
    if one.type == other.type:
        return ones != others
    return bool((to_floats(ones, one.type) != to_floats(others, other.type)).any())
