"""What a load would make of a text encoder with some options. No weight is read."""

from forerun._api.forecast import Forecast
from forerun._backends.budget import WORKING_BYTES
from forerun._backends.choose import unused_gpu, visible_accelerator
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.native.packing import conversion_notes
from forerun._backends.native.weights import encoder_formats, packed_size, parameters_by_format
from forerun._backends.protocol import Capabilities
from forerun._cache.layout import CacheLayout
from forerun._errors import ModelError, SettingError
from forerun._formats.files import shown_bytes
from forerun._formats.tensors import FLOAT_TYPES
from forerun._machine import usable_cores
from forerun._models.checkpoint import Checkpoint
from forerun._models.network import Network
from forerun._models.retrieval.encoder import EncoderNetwork
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import NO_HEAD, LoadOptions, Quant, torch_only


def check_options(checkpoint: Checkpoint, options: LoadOptions) -> None:
    """Refuses those that ask for something which an encoder cannot give."""
    if asked := torch_only(options):
        raise SettingError(
            f"{asked[0]} needs the torch backend, but an encoder runs only on the native backend; "
            "leave it out"
        )
    for name in "draft_model", "draft_head", "lora", "mmproj", "image_max_tokens":
        if getattr(options, name) not in (None, NO_HEAD, {}):
            raise SettingError(f"{name} cannot be used with a text encoder; leave it out")
    if checkpoint.adapter:
        raise ModelError(
            "this encoder comes with a LoRA adapter, which only a language model can use; merge "
            "it into the weights"
        )


def forecast_encoder(
    name: str, checkpoint: Checkpoint, options: LoadOptions, memory: int
) -> Forecast:
    network = checkpoint.network
    formats, size = formats_of(network, options.quant), _size(network, options.quant)
    capabilities = Capabilities(
        name="native",
        device="cpu",
        instruction_set=choose_instruction_set(),
        threads=options.threads or usable_cores(),
        reproducible=True,
        weight_formats=parameters_by_format(formats),
        weight_bytes=size,
        weights_key=(*(file.version for file in network.files), *formats.values()),
        notes=[*checkpoint.notes, *conversion_notes(formats), *_idle_options(options)],
        cache=CacheLayout(1, (), 0),
        most_sequences=options.most_sequences,
        accumulate_tokens=1,
    )
    shortage = None
    if WORKING_BYTES + size > memory:
        least, remedy = WORKING_BYTES + _size(network, "auto"), "choose a smaller model"
        if least <= memory:
            remedy = f"use quant auto (--quant auto), which needs {shown_bytes(least)}"
        shortage = ModelError(
            f"{name} needs {shown_bytes(WORKING_BYTES + size)} of memory with quant "
            f"{options.quant}, but this machine allows {shown_bytes(memory)}; {remedy}"
        )
    return Forecast(capabilities, memory, shortage, size)


def formats_of(network: Network, quant: Quant) -> dict[Weight, Format]:
    assert isinstance(network, EncoderNetwork)
    floats = (weight for weight in network.sensitive if weight.stored.type in FLOAT_TYPES)
    return encoder_formats(network.weights, quant) | encoder_formats(list(floats), "none")


def _size(network: Network, quant: Quant) -> int:
    return sum(packed_size(*each) for each in formats_of(network, quant).items())


def _idle_options(options: LoadOptions) -> list[str]:
    """These are only noted, since a server gives the same options to all its models."""
    usual, names = LoadOptions(), ("cache_bytes", "disk_cache_bytes", "kv_cache")
    notes = [
        f"{name} has no effect, since an encoder keeps no cache"
        for name in names
        if getattr(options, name) != getattr(usual, name)
    ]
    if options.quant == "q4":
        notes.append("quant q4 is only for language models, so this encoder is run as with auto")
    if options.device == options.backend == "auto":
        notes += unused_gpu(visible_accelerator(), "only the native backend runs an encoder")
    return notes
