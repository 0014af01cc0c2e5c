"""A .pte file in ExecuTorch: one that `forerun export` wrote, or one from its own export_llm."""

import gc
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from forerun._backends.exported.manifest import Manifest, read_manifest
from forerun._backends.exported.program import Rows, SampleCall, SamplerInputs
from forerun._backends.protocol import Feature
from forerun._errors import ModelError, SettingError
from forerun._extras import diverted_stderr, import_extra
from forerun._formats.files import damaged, truncated
from forerun._formats.handles import ModelFile
from forerun._machine import usable_cores
from forerun._models.network import ModelInfo

MANIFEST_METHOD = "get_forerun_manifest"
SAMPLE_METHOD = "sample"

_TOKEN_TYPES = {3: np.int32, 4: np.int64}  # by ExecuTorch's number for each
_loaded: "weakref.WeakSet[ExecuTorchProgram]" = weakref.WeakSet()


def import_executorch(purpose: str) -> Any:
    """Imports the runtime's private bindings, and the kernels that language models use.

    The public wrappers also import the whole compiler, which takes several seconds more.
    """
    import_extra("executorch", "executorch", purpose)
    torch = import_extra("torch", "executorch", purpose)
    bindings = import_extra("executorch.extension.pybindings._portable_lib", "executorch", purpose)
    for library in Path(bindings.__file__).parents[1].glob("llm/custom_ops/*custom_ops_aot_lib.*"):
        torch.ops.load_library(library)
    import_extra("executorch.kernels.quantized", "executorch", purpose)
    return bindings


class ExecuTorchProgram:
    runtime = "executorch"
    sample: SampleCall | None = None

    def __init__(self, file: ModelFile, threads: int | None) -> None:
        path = self._path = file.path
        self.file_bytes = _checked_size(file)
        bindings = import_executorch(f"running {path.name}")
        self._tensor = import_extra("torch", "executorch", f"running {path.name}").from_numpy
        with diverted_stderr() as log:  # the runtime logs chatter there, and errors' causes
            try:
                self._load(bindings, threads)
            except RuntimeError as error:
                raise ModelError(
                    f"ExecuTorch cannot load {path} ({_last_cause(log) or error}); it may be "
                    "damaged, or made for another backend than XNNPACK"
                ) from None
        self._text: list[int] = []  # a program without a KV cache reruns all these tokens

    def run(self, rows: Rows, sampler: SamplerInputs | None) -> NDArray[np.float32]:
        if self._position_rows:
            count = len(rows.tokens) if self._position_rows > 1 else 1
            arrays = [[rows.tokens], range(rows.start, rows.start + count)]
        else:
            self._text[rows.start :] = rows.tokens
            arrays = [[self._text]]
        typed = (np.array(x, kind) for x, kind in zip(arrays, self._types, strict=True))
        logits = self._forward([*map(self._tensor, typed)])[0]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-rows.outputs :].float())

    def move(self, sources: Sequence[int], start: int) -> None:
        raise ModelError(self.lacks["trees"])

    def set_interrupted(self, interrupted: bool) -> None:
        """ExecuTorch cannot interrupt a pass."""

    def _sample(self, logits: NDArray[np.float32], inputs: SamplerInputs) -> int:
        return int(self._sampler([*map(self._tensor, (logits[None], *inputs))])[0])

    def _load(self, bindings: Any, threads: int | None) -> None:
        self.threads = _size_pool(bindings, threads)
        _loaded.add(self)
        verification = bindings.Verification.InternalConsistency
        self._program = bindings._load_program(str(self._path), program_verification=verification)
        self._describe()
        self._forward = self._program.load_method("forward")
        if self._ours and SAMPLE_METHOD in self._methods:
            self._sampler, self.sample = self._program.load_method(SAMPLE_METHOD), self._sample

    def _describe(self) -> None:
        program, name = self._program, self._path.name
        self._methods = {program.get_method_name(i) for i in range(program.num_methods())}
        self._ours = MANIFEST_METHOD in self._methods
        if not {"forward", "get_max_seq_len"} <= self._methods:
            raise self._foreign("it has no forward and get_max_seq_len methods")
        meta = program.method_meta("forward")
        inputs = [meta.input_tensor_meta(i) for i in range(meta.num_inputs())]
        shapes, logits = [each.sizes() for each in inputs], meta.output_tensor_meta(0).sizes()
        if (
            [len(shape) for shape in shapes] not in ([2], [2, 1])
            or len(logits) not in (2, 3)
            or any(each.dtype() not in _TOKEN_TYPES for each in inputs)
        ):
            raise self._foreign("its forward method does not take tokens and a position")
        self._types = [_TOKEN_TYPES[each.dtype()] for each in inputs]
        self._position_rows = shapes[1][0] if len(shapes) == 2 else 0
        self.most_rows = shapes[0][1]
        self.most_outputs = logits[1] if len(logits) == 3 else 1
        self.lacks: dict[Feature, str] = {
            "trees": f"{name} takes no attention mask, so it cannot check a tree of guesses"
        }
        if self._ours:
            self.manifest = read_manifest(self._path, self._constant(MANIFEST_METHOD)[0])
            return
        self.manifest = self._manifest_of_export_llm(logits[-1])
        # Its cache may be a ring buffer or a recurrent state, and the file does not say.
        self.lacks["rewinding"] = f"{name} is not Forerun's own, so its cache cannot be rewound"

    def _manifest_of_export_llm(self, vocab_size: int) -> Manifest:
        context = self.most_rows
        if self._position_rows:
            lengths = self._constant("get_max_context_len") or self._constant("get_max_seq_len")
            context = lengths[0]
        layers = (self._constant("get_n_layers") or [0])[0]
        return Manifest(
            model_info=ModelInfo(
                "unknown", layers, parameters=0, vocab_size=vocab_size, context=context
            ),
            quant=None,
            weight_formats={},
            cache_bytes=0,
            end_tokens=frozenset(self._constant("get_eos_ids")),
            sampling={},
            tokenizer=None,
            chat_template=None,
        )

    def _constant(self, method: str) -> list[Any]:
        return list(self._program.load_method(method)([])) if method in self._methods else []

    def _foreign(self, problem: str) -> ModelError:
        return ModelError(
            f"{self._path} is not a language model for ExecuTorch's text runner: {problem}; "
            "export one with `forerun export` or export_llm"
        )


def _size_pool(bindings: Any, asked: int | None) -> int:
    """ExecuTorch has one thread pool, which can be resized only while no program is loaded."""
    present, wanted = int(bindings._threadpool_get_thread_count()), asked or usable_cores()
    if present != wanted:
        gc.collect()  # closed models may linger in reference cycles
        if not _loaded:
            bindings._unsafe_reset_threadpool(wanted)
            return wanted
        if asked:
            raise SettingError(
                f"threads is {asked}, but ExecuTorch is running another model on {present}; "
                "close that first, or leave threads out"
            )
    return present


def _last_cause(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    causes = [line.partition("] ")[2] for line in lines if not line.startswith("[cpuinfo")]
    return next((cause for cause in reversed(causes) if "See logs" not in cause), "")


def _checked_size(file: ModelFile) -> int:
    """The file's size. The header is checked here, since some damage crashes the runtime."""
    path, size, header = file.path, file.size, file.read(0, 40).ljust(40, b"\0")
    if header[4:6] != b"ET":
        raise damaged(path, "it does not start as an ExecuTorch program does")
    if header[8:10] == b"eh":
        length, program, segments, segment_bytes = struct.unpack_from("<IQQQ", header, 12)
        needed = max(program, segments + (segment_bytes if length >= 32 else 0))
        if size < needed:
            raise truncated(path, size, needed)
    return size
