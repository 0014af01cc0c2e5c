"""Writes a model as an ONNX graph."""

import functools
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from forerun._backends.exported.onnx import MANIFEST_KEY
from forerun._backends.native.backend import pack_weights
from forerun._backends.native.calibration import CalibrationPrompts
from forerun._backends.native.threads import start_threads
from forerun._backends.native.unpacking import ggml_rows
from forerun._export.onnx_graph import Graph
from forerun._export.request import ExportRequest
from forerun._export.stages import stage
from forerun._export.weights import GROUP, Quantise, split_blocks
from forerun._formats.source import weights_beside
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import LoadOptions

_OPSET = 18
_MOST_INSIDE = 1_900_000_000  # bytes of weights: an ONNX file is limited to 2 GiB
_ALIGNMENT = 1 << 16  # so that a runtime can map each tensor
_LEAST_OUTSIDE = 4096  # bytes; smaller tensors stay inside: they may be shapes that loaders need


def quantiser(network: Network, options: LoadOptions, prompts: CalibrationPrompts) -> Quantise:
    """The same integers that the native backend runs, in the layout of MatMulNBits."""

    @functools.cache
    def packed() -> Any:
        return pack_weights(network, options, start_threads(options.threads), prompts)

    def quantise(weight: Weight, format: Format) -> dict[str, Tensor]:
        rows = ggml_rows(packed().views[weight], format, *weight.shape)
        integers, scales = split_blocks(rows, format)
        codes = (integers.short() + (8 if format is Format.q4 else 128)).byte()
        codes = codes.view(len(codes), -1, GROUP)
        if format is Format.q4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        return {"codes": codes, "scales": scales}

    return quantise


def write(request: ExportRequest) -> None:
    graph = Graph(request.network, request.weights, request.include_sampler).eval()
    examples, varying = zip(*graph.examples.values(), strict=True)
    with stage("1/3 Tracing the forward pass", request.stages_shown):
        traced = torch.export.export(graph, examples, dynamic_shapes=(varying,))
    with stage("2/3 Translating to ONNX", request.stages_shown):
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
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the user's paths
    model.metadata_props[MANIFEST_KEY] = request.manifest.to_json()
    with stage("3/3 Writing", request.stages_shown):
        file, values = request.stand_in(request.target), list(model.graph.initializers.values())
        if (
            sum(tensor.nbytes for value in values if (tensor := value.const_value) is not None)
            > _MOST_INSIDE
        ):
            _move_outside(values, request)
        file.write_bytes(ir.to_proto(model).SerializeToString())


def _move_outside(values: list[ir.Value], request: ExportRequest) -> None:
    data = weights_beside(request.target)
    with request.stand_in(data).open("wb") as file:
        for value in values:
            if (tensor := value.const_value) is not None and tensor.nbytes >= _LEAST_OUTSIDE:
                offset = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
                size, shape = file.write(tensor.tobytes()), ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    data.name, offset, size, tensor.dtype, shape=shape, name=str(value.name)
                )
