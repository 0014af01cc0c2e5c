"""Writes a model as an ONNX graph."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forerun._backends.exported.onnx import MANIFEST_KEY
from forerun._backends.native.backend import pack_weights, start_threads
from forerun._backends.native.calibration import Openings
from forerun._backends.native.unpacking import ggml_rows
from forerun._export.onnx_graph import Graph
from forerun._export.stages import stage
from forerun._export.weights import GROUP, Quantise, Weights, split_blocks
from forerun._formats.atomic import replacing
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import LoadOptions

_OPSET = 18
_MOST_INSIDE = 1_900_000_000  # bytes of weights: one file of ONNX ends at 2 GiB
_LEAST_OUTSIDE = 4096  # bytes of a tensor; smaller ones may be shapes, which loaders read first


def quantiser(network: Network, options: LoadOptions, openings: Openings) -> Quantise:
    """The very integers that the native backend runs, as MatMulNBits takes them."""

    @functools.cache
    def packed() -> Any:
        return pack_weights(network, options, start_threads(options.threads), openings)

    def quantise(weight: Weight, format: Format) -> dict[str, Tensor]:
        rows = ggml_rows(packed().views[weight], format, *weight.shape)
        integers, scales = split_blocks(rows, format)
        codes = (integers.short() + (8 if format is Format.q4 else 128)).byte()
        codes = codes.view(len(codes), -1, GROUP)
        if format is Format.q4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        return {"codes": codes, "scales": scales}

    return quantise


def build(
    network: Network, weights: Weights, manifest: str, include_sampler: bool, shown: bool
) -> Callable[[Path], None]:
    """Returns what writes the file."""
    graph = Graph(network, weights, include_sampler).eval()
    examples, varying = zip(*graph.examples.values(), strict=True)
    with stage("1/3 Tracing the forward pass", shown):
        traced = torch.export.export(graph, examples, dynamic_shapes=(varying,))
    with stage("2/3 Translating to ONNX", shown):
        program = torch.onnx.export(
            traced,
            input_names=list(graph.examples),
            output_names=graph.output_names,
            dynamic_shapes=(varying,),  # only for the sizes' names
            opset_version=_OPSET,
            verbose=False,
        )
        assert program
        model = program.model
        for node in model.graph.all_nodes():  # stack traces, with this machine's paths
            node.metadata_props.clear()
        model.graph.metadata_props.clear()
        model.metadata_props[MANIFEST_KEY] = manifest

    def write(target: Path) -> None:
        with stage("3/3 Writing", shown):
            _save(model, target)

    return write


def _save(model: Any, target: Path) -> None:
    """Large weights go in a second file, which takes its name just before the graph does."""
    import onnx_ir as ir

    data = target.with_name(f"{target.name}.data")
    values = list(model.graph.initializers.values())
    with contextlib.ExitStack() as files:
        graph_file = files.enter_context(replacing(target))
        outside = sum(value.const_value.nbytes for value in values) > _MOST_INSIDE
        if outside:
            with files.enter_context(replacing(data)).open("wb") as file:
                for value in values:
                    if (tensor := value.const_value).nbytes >= _LEAST_OUTSIDE:
                        offset = file.seek(-(-file.tell() // 65536) * 65536)  # so it can be mapped
                        size = file.write(tensor.tobytes())
                        value.const_value = ir.ExternalTensor(
                            data.name,
                            offset,
                            size,
                            tensor.dtype,
                            shape=tensor.shape,
                            name=value.name,
                        )
        graph_file.write_bytes(ir.to_proto(model).SerializeToString())
