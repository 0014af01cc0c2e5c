"""A checkpoint from a folder of safetensors files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from forerun._formats.files import read_json
from forerun._formats.handles import ModelFiles
from forerun._formats.safetensors import read_folder
from forerun._formats.scaled import can_read_quantization
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor, to_floats
from forerun._models.checkpoint import Checkpoint, only_a_head, sampling_defaults, unknown_family
from forerun._models.config import Config
from forerun._models.families import all_families, gemma4, hf_family
from forerun._models.family import Family
from forerun._models.finder import Finder
from forerun._models.model_config import checked
from forerun._models.network import Network

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OUTER_KEYS = ("tie_word_embeddings", "eos_token_id")  # these override those in text_config
_REFUSED = (
    "quantization",
    "use_bidirectional_attention",
    "per_layer_config",
    "num_local_experts",
)
# Each prefix that a file may give the model's body, and the name that its head then has.
_PLACES = {
    "model.": "lm_head",
    "transformer.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.language_model.": "lm_head",
    "model.text_model.": "lm_head",
    "": "lm_head",
}
# Constants that older versions of transformers saved with the weights.
_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_ROWS_COMPARED = 16


def open_folder(folder: Path, context: int | None, files: ModelFiles | None = None) -> Checkpoint:
    files = files or ModelFiles()
    family, config = read_config(folder / "config.json", files)
    network, tensors = _network(folder, family, config, context, files)
    path = folder / "generation_config.json"
    generation = Config(path, read_json(path, files, optional=True))
    sampling = sampling_defaults(generation, {key: key for key in _SAMPLING_KEYS})
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    ends = config.token_ids("eos_token_id") | generation.token_ids("eos_token_id")
    suppressed = frozenset(generation.token_ids("suppress_tokens"))
    return Checkpoint(family, network, folder, frozenset(ends), sampling, suppressed, tensors)


def _family(path: Path, model_type: str) -> Family:
    if not (family := hf_family(model_type)):
        raise unknown_family(path, model_type, [family.name for family in all_families()])
    return family


def read_config(path: Path, files: ModelFiles) -> tuple[Family, Config]:
    """The family, and the language model's part of the config with the family's defaults."""
    whole = Config(path, read_json(path, files))
    if whole.get("model_type") in gemma4.ASSISTANT_TYPES:
        raise only_a_head(path.parent)
    return language_config(whole)


def language_config(whole: Config) -> tuple[Family, Config]:
    config, path = whole, whole.path
    family, values = _family(path, whole.text("model_type")), dict(whole.values)
    if "text_config" in whole:
        config = whole.section("text_config")
        values = {**config.values, **{key: values[key] for key in _OUTER_KEYS if key in whole}}
        family = _family(path, config.text("model_type", whole.text("model_type")))
    config = replace(config, values={**family.hf.defaults, **values}, renamed=family.hf.renamed)
    for key in (*_REFUSED, *family.hf.refused):
        if key not in family.hf.accepted and (config.get(key) or whole.get(key)):
            raise config.unsupported(key)
    for each in config, whole:
        if (how := each.section("quantization_config").values) and not can_read_quantization(how):
            raise config.unsupported(f"a quantization_config of {how.get('quant_method')!r}")
    if not config.flag("is_causal", True):
        raise config.unsupported("attention in both directions (is_causal)")
    return family, config


def _network(
    folder: Path, family: Family, config: Config, context: int | None, files: ModelFiles
) -> tuple[Network, Mapping[str, StoredTensor]]:
    form, model = family.hf, checked(family.hf.read(config), config)
    context, tensors = model.choose_context(context), read_folder(folder, files)
    table = f"{form.tensors['embedding']}.weight"
    prefix = next((prefix for prefix in _PLACES if prefix + table in tensors), "model.")
    names, *others = (
        {role: prefix + name for role, name in each.items()}
        for each in (form.tensors, *form.other_tensors)
    )
    names["head"] = _PLACES[prefix]
    of_layers = [name for name in names.values() if "{}" in name]
    if any(f"{name.format(len(model.layers))}.weight" in tensors for name in of_layers):
        raise config.invalid("num_hidden_layers", "the number of layers in the weights")
    if model.tied_head and _differ(tensors, prefix + table, f"{names['head']}.weight"):
        model = replace(model, tied_head=False)  # a fine-tune that trained its head separately

    # Other parts, such as an image encoder, have no bearing on text.
    ours = (of_layers[0].partition("{}")[0], f"{names['head']}.bias")
    must_use = [name for name in tensors if name.startswith(ours) and not name.endswith(_BUFFERS)]
    norms = (role for role in names if role.endswith("norm") and role not in form.plain_norms)
    finder = Finder(
        folder,
        tensors,
        (names, *others),
        transposed=form.transposed,
        alternating_experts=form.alternating_experts,
        norm_addends=dict.fromkeys(norms, form.norm_addend),
    )
    return finder.network(family.name, model, context, must_use), tensors


def _differ(tensors: Mapping[str, StoredTensor], *names: str) -> bool:
    """Whether two matrices both exist and differ, judged by a sample of evenly spaced rows."""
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
