"""Writes a model as an ExecuTorch program, lowered to XNNPACK."""

import functools
import tempfile
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - lets them be traced
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

from forerun._backends.exported.executorch import MANIFEST_METHOD, SAMPLE_METHOD
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.native.calibration import Calibration, CalibrationPrompts
from forerun._backends.native.threads import start_threads
from forerun._backends.native.unpacking import ggml_rows
from forerun._backends.torch.weights import load_stack
from forerun._export.executorch_methods import ForwardMethod, SampleMethod
from forerun._export.request import ExportRequest
from forerun._export.sampler import example_inputs
from forerun._export.stages import stage
from forerun._export.weights import GROUP, Quantise, split_blocks
from forerun._formats.atomic import explaining_writes
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import LoadOptions

_MOST_ROWS = 128  # in a pass; memory is planned for that many
_LEAST_SCALE = 2.0**-100  # XNNPACK refuses a scale of zero


def quantiser(network: Network, options: LoadOptions, prompts: CalibrationPrompts) -> Quantise:
    """q4 is calibrated, in groups. q8 has one scale per row, since XNNPACK has no 8-bit groups."""

    @functools.cache
    def calibration() -> Calibration:
        isa, team = choose_instruction_set(), start_threads(options.threads)
        return Calibration(
            network, prompts, isa, team, bool(options.progress), positive_scales=True
        )

    def quantise(weight: Weight, format: Format) -> dict[str, Tensor]:
        if format is Format.q4:
            packed = memoryview(calibration().packed(weight))
            codes, scales = split_blocks(ggml_rows(packed, format, *weight.shape), format)
            codes *= (scales > 0).repeat_interleave(GROUP, 1)
            zeros = torch.zeros_like(scales, dtype=torch.int8)
            return {"codes": codes, "scales": scales.clamp(min=_LEAST_SCALE), "zeros": zeros}
        floats, tensors = load_stack([weight], torch.device("cpu"), torch.float32), {}
        if weight is network.embedding:
            tensors["table"], tensors["table_scales"] = _rounded(floats, GROUP)
        if weight is not network.embedding or weight is network.head.weight:
            codes, scales = _rounded(floats, floats.shape[1])
            zeros = torch.zeros(len(codes), dtype=torch.int64)
            tensors |= {"codes": codes, "scales": scales[:, 0].contiguous(), "zeros": zeros}
        return tensors

    return quantise


def _rounded(floats: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = floats.view(len(floats), -1, group)
    scales = (groups.abs().amax(-1) / 127).clamp(min=_LEAST_SCALE)
    return (groups / scales[..., None]).round().to(torch.int8).flatten(1), scales


def write(request: ExportRequest) -> None:
    with stage("1/4 Tracing the forward pass", request.stages_shown):
        methods = {"forward": _trace_forward(request)}
        if request.include_sampler:
            methods[SAMPLE_METHOD] = _trace_sample(request)
    scratch = (
        f"ExecuTorch's temporary files in {tempfile.gettempdir()}",
        "set TMPDIR to another place",
    )
    with (
        stage("2/4 Lowering to XNNPACK, which takes minutes", request.stages_shown),
        explaining_writes(*scratch),
    ):
        lowered = to_edge_transform_and_lower(
            methods,
            partitioner={"forward": [XnnpackPartitioner()]},
            constant_methods=_runner_metadata(request),
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    with stage("3/4 Planning memory", request.stages_shown), explaining_writes(*scratch):
        config = ExecutorchBackendConfig(
            memory_planning_pass={name: _InArena(arena) for arena, name in enumerate(methods, 1)},
            sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
        )
        program = lowered.to_executorch(config)
    with (
        stage("4/4 Writing", request.stages_shown),
        request.stand_in(request.target).open("wb") as file,
    ):
        program.write_to_file(file)


def _most_rows(request: ExportRequest) -> int:
    return min(_MOST_ROWS, request.network.context - 1)


def _trace_forward(request: ExportRequest) -> ExportedProgram:
    examples = torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    # A named Dim would fail on the tracer's assumption that no size is 1, which is harmless here.
    varying: Any = {1: Dim.DYNAMIC(min=1, max=_most_rows(request))}, {}
    module = ForwardMethod(request.network, request.weights)
    return torch.export.export(module, examples, dynamic_shapes=varying)


def _trace_sample(request: ExportRequest) -> ExportedProgram:
    info = request.network.info
    inputs, varying = zip(
        *example_inputs(info.vocab_size, info.context, 1, None).values(), strict=True
    )
    examples = torch.zeros(1, info.vocab_size), *inputs
    return torch.export.export(
        SampleMethod(info.vocab_size), examples, dynamic_shapes=({}, varying)
    )


class _InArena(MemoryPlanningPass):  # type: ignore[misc]
    """Gives a method its own memory arena.

    Some runtimes share arenas between methods, and the sampler must not overwrite the KV cache.
    """

    def __init__(self, arena: int) -> None:
        super().__init__(alloc_graph_input=False)
        self._arena = arena

    def run(self, graph_module: Any, graph_signature: Any = None) -> Any:
        for node in graph_module.graph.nodes:
            for spec in tree_leaves(node.meta.get("spec")):
                if hasattr(spec, "mem_id") and not hasattr(spec, "_base"):  # not a view
                    spec.mem_id = self._arena
        return super().run(graph_module, graph_signature)


def _runner_metadata(request: ExportRequest) -> dict[str, Any]:
    """The methods that ExecuTorch's TextLLMRunner asks for, and our own."""
    info = request.network.info
    values = {
        "get_max_seq_len": _most_rows(request),
        "get_max_context_len": info.context,
        "get_vocab_size": info.vocab_size,
        "get_n_layers": info.layers,
        "get_bos_id": request.start_token,
        "get_eos_ids": sorted(request.manifest.end_tokens) or None,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
        MANIFEST_METHOD: request.manifest.to_json(),
    }
    return {name: value for name, value in values.items() if value is not None}
