"""The files that sentence-transformers saves beside a model, in its old and current layouts."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from forerun._errors import ModelError
from forerun._formats.files import damaged, read_json, read_text
from forerun._formats.handles import ModelFiles
from forerun._formats.safetensors import read_folder
from forerun._models.config import Config
from forerun._models.finder import Finder
from forerun._models.ops import Activation
from forerun._models.retrieval import MODULES
from forerun._models.retrieval.recipe import Messages, Pooling, Recipe, dense

_LIBRARY = "sentence_transformers."
_BODY_CONFIGS = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "xlm-roberta")]
_OLD_POOLING: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_VECTOR = "sentence_embedding"  # the name under which modules pass it on


class Module(NamedTuple):
    kind: str  # the library's own go by their class alone, which has moved between versions
    folder: Path


def read_modules(folder: Path, files: ModelFiles) -> list[Module]:
    """Empty if the folder has no such list. The first is the transformer."""
    if not files.exists(path := folder / MODULES):
        return []
    try:
        entries = json.loads(read_text(path, files))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); mend or replace it") from None
    modules = []
    for entry in entries if isinstance(entries, list) and entries else [None]:
        match entry:
            case {"type": str(kind), "path": str(place)} if (kind + place).isprintable():
                if Path(place).anchor or ".." in Path(place).parts:
                    raise damaged(path, f"{place!r} is not a folder within the model's")
                name = kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind
                modules.append(Module(name, folder / place))
            case _:
                raise damaged(path, "it is not a list of modules, each with a type and a path")
    if modules[0].kind != "Transformer":
        raise Config(path, {}).unsupported(f"the module {modules[0].kind!r}")
    return modules


def with_modules(recipe: Recipe, folder: Path, modules: list[Module], files: ModelFiles) -> Recipe:
    """`modules` are those after the transformer. They decide the recipe's use too."""
    listing, before = Config(folder / MODULES, {}), "Transformer"
    for kind, place in (module for module in modules if module.kind != "Dropout"):
        config = _config(place / "config.json", files, optional=kind not in ("Pooling", "Dense"))
        match before, kind:
            case "Transformer", "Pooling":
                pools_prompt = config.flag("include_prompt", True)
                recipe = replace(recipe, pooling=_pooling(config), pools_prompt=pools_prompt)
            case "Transformer", "LogitScore" if not recipe.bidirectional:
                keys = ["true_token_id", *["false_token_id"] * ("false_token_id" in config)]
                answers = tuple(config.count(key, least=0) for key in keys)
                recipe = replace(recipe, use="rerank", pooling=("lasttoken",), answers=answers)
            case "Pooling" | "Dense", "Dense":
                recipe = _with_dense(recipe, config, files)
            case "Pooling" | "Dense", "Normalize" if recipe.use == "embedding":
                recipe = replace(recipe, normalized=True)
            case _, "Pooling" | "Dense" | "Normalize" | "LogitScore":
                raise listing.unsupported(f"the module {kind!r} after {before!r}")
            case _:
                raise listing.unsupported(f"the module {kind!r}")
        before = kind
    return recipe


def with_inputs(
    recipe: Recipe, folder: Path, body: Path, files: ModelFiles, notes: list[str]
) -> Recipe:
    """With what the files say of prompts and lengths. `body` is the transformer's folder."""
    paths = [body / name for name in _BODY_CONFIGS]
    own = _config(next(filter(files.exists, paths), paths[0]), files)
    whole = _config(folder / "config_sentence_transformers.json", files)
    listed = whole.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.values}
    default = whole.text("default_prompt_name", "")
    if default and default not in prompts:
        raise whole.invalid("default_prompt_name", "the name of one of its prompts")
    if prompts.get(default):
        notes.append(f"by default, inputs get the model's prompt {prompts[default]!r}")

    processing, modalities = own.section("processing_kwargs"), own.section("modality_config")
    messages = None
    if "message" in modalities:
        is_structured = modalities.section("message").get("format") == "structured"
        messages = Messages(processing.section("chat_template").values, is_structured)
    if unused := [
        key for key in processing.values if key != "chat_template" and processing.get(key)
    ]:
        notes.append(f"its processing_kwargs for {', '.join(map(ascii, unused))} are not applied")
    return replace(
        recipe,
        longest=own.count("max_seq_length") if "max_seq_length" in own else _usual(body, files),
        lower_case=own.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        messages=messages,
        most_dimensions=whole.count("truncate_dim") if "truncate_dim" in whole else None,
    )


def _config(path: Path, files: ModelFiles, *, optional: bool = True) -> Config:
    return Config(path, read_json(path, files, optional=optional))


def _usual(body: Path, files: ModelFiles) -> int | None:
    """The length where the library's own files give none. A tokenizer with no limit says 1e30."""
    lengths = (
        _config(body / "tokenizer_config.json", files).get("model_max_length"),
        _config(body / "config.json", files).get("max_position_embeddings"),
    )
    return min((n for n in lengths if type(n) is int and 0 < n <= 1 << 24), default=None)


def _pooling(config: Config) -> tuple[Pooling, ...]:
    if "pooling_mode" not in config:
        return tuple(mode for key, mode in _OLD_POOLING.items() if config.flag(key)) or ("mean",)
    given = config.get("pooling_mode")
    modes: list[Any] = given if isinstance(given, list) else [given]
    if not modes or any(mode not in get_args(Pooling) for mode in modes):
        raise config.invalid("pooling_mode", f"one or more of {', '.join(get_args(Pooling))}")
    return tuple(modes)


def _with_dense(recipe: Recipe, config: Config, files: ModelFiles) -> Recipe:
    function = config.text("activation_function", "Tanh")
    if not (activation := _ACTIVATIONS.get(function.rpartition(".")[2])):
        raise config.unsupported(f"the activation {function!r}")
    if config.flag("use_residual"):
        raise config.unsupported("use_residual")
    given, result = (config.text(f"module_{end}_name", _VECTOR) for end in ("input", "output"))
    if given != _VECTOR or result not in (_VECTOR, "scores"):
        raise config.unsupported(f"a dense layer from {given!r} to {result!r}")
    if config.count("in_features") != recipe.width:
        raise config.invalid("in_features", f"{recipe.width}, which the module before it gives")
    size, folder = config.count("out_features"), config.path.parent
    if result == "scores" and size != 1:
        raise config.invalid("out_features", "1, for a score")
    role = f"dense.{len(recipe.layers)}"
    finder = Finder(folder, read_folder(folder, files), [{role: "linear"}])
    layer = dense(finder, role, (size, recipe.width), config.flag("bias", True), activation)
    use = "rerank" if result == "scores" else recipe.use
    return replace(recipe, use=use, layers=(*recipe.layers, layer))
