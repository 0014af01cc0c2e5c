"""Decides what a batch job does, from its flags, its model and its requests."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from forerun import SettingError
from forerun._api.uses import USES, require_use
from forerun._batch.fingerprints import fetched
from forerun._batch.reading import Entry, Input
from forerun._batch.requests import Recipe, parse
from forerun._batch.text_requests import ARGUMENTS
from forerun._cli.adapters import CHOICE, choose_adapter, either, names_of, require_loaded
from forerun._cli.flags import flag_name, options_from, settings_from
from forerun._cli.retrieval import refuse_named_adapters
from forerun._cli.terminal import say
from forerun._cli.uses import uses_at
from forerun._formats.handles import ModelFiles

_TEXT_FLAGS = ("dimensions", "prompt_name", "truncate", "query")


def recipe_for(arguments: argparse.Namespace, source: Input) -> Recipe:
    recipe = Recipe(
        model=arguments.model,
        name=arguments.model,
        options=options_from(arguments),
        seed=arguments.seed,
        settings={},
        raw=arguments.raw,
        system=arguments.system,
        folder=Path.cwd(),
    )
    with ModelFiles() as files:
        use = _use(recipe.model, uses_at(fetched(recipe)[0], files), source)
    if use == "completion":
        _account_for_adapters(arguments, source)
    else:
        refuse_named_adapters(recipe.options)
    writing = {k: v for k, v in settings_from(arguments).items() if k != "seed"}
    texts = {k: v for k in _TEXT_FLAGS if (v := getattr(arguments, k)) is not None}
    unfit = [name for name in texts if name not in ARGUMENTS.get(use, ())]
    if use != "completion":
        unfit += [*map(flag_name, writing), *["raw"] * recipe.raw]
        unfit += ["system"] * (recipe.system is not None)
    if unfit:
        raise SettingError(
            f"--{unfit[0].replace('_', '-')} is not for this job: {recipe.model} is "
            f"{USES[use].noun}, which {USES[use].job}; leave it out, or name another model with -m"
        )
    return dataclasses.replace(recipe, use=use, settings=writing | texts)


def _use(name: str, able: list[str], source: Input) -> str:
    """Only the first request can tell what is wanted of a model that can also write."""
    first = next(_parsed(source.entries(), bare=True), {})
    if "messages" in first:
        require_use(name, "completion", able)
    has_prompt = "messages" in first or ("prompt" in first and not source.is_plain)
    return "completion" if has_prompt and "completion" in able else able[0]


def _account_for_adapters(arguments: argparse.Namespace, source: Input) -> None:
    """Says which adapters the job would never use."""
    names, chosen = names_of(arguments.lora), getattr(arguments, CHOICE)
    choosers = (entry for entry in source.entries() if '"lora"' in entry.text) if names else ()
    asked = {lora for f in _parsed(choosers) if (lora := f.get("lora")) in names}
    if not asked:
        chosen = choose_adapter(arguments, '--use-lora, or a request\'s "lora",')
    elif chosen is not None:
        require_loaded(chosen, arguments.lora)
    if (asked or chosen) and (idle := [name for name in names if name not in {*asked, chosen}]):
        say(f"note: no request uses the adapter {either(idle)}")


def _parsed(entries: Iterable[Entry], *, bare: bool = False) -> Iterator[dict[str, Any]]:
    for entry in entries:
        with contextlib.suppress(SettingError):  # it will get an error record
            yield parse(entry, bare=bare)
