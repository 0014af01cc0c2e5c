"""Loads what embeds or reranks: a whole text encoder, or the readout of a language model."""

import dataclasses
from typing import NamedTuple, cast

from forerun._api.encoder_plan import forecast_encoder, formats_of
from forerun._api.retriever import Retriever
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.native.encoder import NativeRunner
from forerun._backends.native.threads import start_threads
from forerun._backends.native.weights import MappedWeights, encoder_formats
from forerun._backends.protocol import Capabilities
from forerun._engine.encoding import EncodingLoop
from forerun._engine.engine import Engine
from forerun._errors import ModelError
from forerun._formats.handles import require_one_version
from forerun._machine import usable_memory
from forerun._models.checkpoint import Checkpoint
from forerun._models.network import Network, files_of
from forerun._models.ops import Linear
from forerun._models.retrieval.encoder import EncoderNetwork
from forerun._models.retrieval.recipe import Dense, Recipe
from forerun._models.retrieval.vectors import Readout, TextEncoder
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import LoadOptions
from forerun._text.retrieval_inputs import Inputs
from forerun._text.room import Room
from forerun._text.vocabulary import Vocabulary


class OpenEncoder(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    capabilities: Capabilities
    encoder: TextEncoder
    runner: NativeRunner

    def engine(self, rows: int, most_texts: int | None) -> Engine:
        return Engine(EncodingLoop(self.encoder.encode, rows, most_texts), [self.runner])


def open_encoder(
    name: str, checkpoint: Checkpoint, recipe: Recipe, vocabulary: Vocabulary, options: LoadOptions
) -> OpenEncoder:
    planned, _, shortage, _ = forecast_encoder(name, checkpoint, options, usable_memory())
    if shortage:
        raise shortage
    network = cast(EncoderNetwork, checkpoint.network)
    formats = formats_of(network, options.quant)
    runner, notes = _runner(formats, "encoder", network, options, options.threads)
    capabilities = dataclasses.replace(planned, notes=[*planned.notes, *notes])
    encoder = TextEncoder(network, recipe, runner)
    return OpenEncoder(checkpoint, vocabulary, capabilities, encoder, runner)


def open_readout(
    network: Network, recipe: Recipe, vocabulary: Vocabulary, options: LoadOptions
) -> Readout:
    """It runs on the engine's own thread, and natively whatever runs the model."""
    if recipe.answers:
        recipe = dataclasses.replace(recipe, layers=(_answers(network, recipe, vocabulary),))
    formats = encoder_formats(recipe.weights, "none")
    return Readout(recipe, _runner(formats, "readout", network, options, 1)[0])


def retriever(
    recipe: Recipe, vocabulary: Vocabulary, context: Room, longest: int, readout: Readout | None
) -> Retriever:
    """`longest` is the most that the context option may ask for."""
    room = context
    if recipe.bidirectional:
        remedy = context.remedy if context.tokens < longest else ""
        room = Room(context.tokens, f"the model reads at most {context.tokens}", remedy)
    elif recipe.longest and recipe.longest < context.tokens:
        room = Room(recipe.longest, f"the model reads at most {recipe.longest}", "")
    return Retriever(recipe, Inputs(vocabulary, recipe, room), room, readout)


def _runner(
    formats: dict[Weight, Format],
    kind: str,
    owner: Network,
    options: LoadOptions,
    threads: int | None,
) -> tuple[NativeRunner, list[str]]:
    team, mapped = start_threads(threads), MappedWeights()
    if formats:
        mapped.add(formats, kind, owner.files, team, bool(options.progress))
        require_one_version(files_of(formats))
    return NativeRunner(mapped, choose_instruction_set(), team), mapped.notes


def _answers(network: Network, recipe: Recipe, vocabulary: Vocabulary) -> Dense:
    """The head's rows for these tokens, which spares the logits of all others."""
    head, config, ids = network.head.weight, network.config, []
    if config.logit_cap or config.logit_scale != 1:
        raise ModelError("its logits are scaled or capped, which is not supported in a reranker")
    for answer in recipe.answers:
        id = answer if isinstance(answer, int) else vocabulary.tokenizer.token_to_id(answer)
        if id is None or id >= head.shape[0]:
            raise ModelError(f"it has no token {answer!r}, whose logit makes its score")
        ids.append(id)
    shape = len(ids), head.shape[1]
    return Dense(Linear(dataclasses.replace(head, shape=shape, picked=tuple(ids), use="float")))
