"""An .onnx file that `forerun export` wrote, in ONNX Runtime. Nothing here needs PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._backends.exported.manifest import read_manifest
from forerun._backends.exported.program import Rows, SampleCall, SamplerInputs
from forerun._backends.protocol import Feature, Interrupted
from forerun._errors import ModelError
from forerun._extras import import_extra
from forerun._machine import usable_cores

MANIFEST_KEY = "forerun"  # in the model's metadata
NEXT = "next_"  # state that comes in as `name` goes out as `next_name`

_ONLY_FATAL = 4  # a log level; errors need no log, since they are raised too


class OnnxProgram:
    runtime = "onnx"
    sample: SampleCall | None = None

    def __init__(self, path: Path, file_bytes: int, threads: int | None) -> None:
        self.file_bytes, self.threads = file_bytes, threads or usable_cores()
        # ONNX Runtime sends telemetry unless this is set before it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        ort = import_extra("onnxruntime", "onnx", f"running {path.name}")
        self._session = _open_session(ort, path, self.threads)
        described = self._session.get_modelmeta().custom_metadata_map.get(MANIFEST_KEY)
        if described is None:
            raise ModelError(
                f"{path} was not written by `forerun export`, and other ONNX graphs have other "
                "inputs; export the model from its safetensors or GGUF files"
            )
        self.manifest = read_manifest(path, described)
        self.most_rows = self.most_outputs = self.manifest.model_info.context
        self._options, self._binding = ort.RunOptions(), self._session.io_binding()
        self._options.log_severity_level = _ONLY_FATAL

        self._result, *carried = (output.name for output in self._session.get_outputs())
        self.lacks: dict[Feature, str] = {}
        if self._result != "logits":
            self.lacks["logits"] = (
                f"{path.name} returns token ids and no logits; export it without --include-sampler"
            )
        self._binding.bind_output(self._result)  # first, since outputs come in the order bound
        # Each piece of state is read from and written to the same memory, so none is copied.
        self._state: dict[str, NDArray[Any]] = {}
        for given in self._session.get_inputs():
            if NEXT + given.name in carried:
                array = self._state[given.name] = np.zeros(given.shape, np.float32)
                value = ort.OrtValue.ortvalue_from_numpy(array)
                self._binding.bind_ortvalue_input(given.name, value)
                self._binding.bind_ortvalue_output(NEXT + given.name, value)
        self._cache = [array for array in self._state.values() if array.ndim == 3]

    def run(self, rows: Rows, sampler: SamplerInputs | None) -> NDArray[Any]:
        start, count = rows.start, len(rows.tokens)
        mask = np.zeros((count, start + count), np.bool_)
        for row, parent in enumerate(rows.parents):
            mask[row] = np.arange(start + count) < start if parent < 0 else mask[parent]
            mask[row, start + row] = True
        inputs = {
            "tokens": np.array(rows.tokens, np.int64),
            "positions": mask.sum(1, np.int64) - 1,
            "cells": np.arange(start, start + count, dtype=np.int64),
            "attention_mask": mask,
            "outputs": np.arange(count - rows.outputs, count, dtype=np.int64),
            **(sampler._asdict() if sampler else {}),
        }
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output(self._result)  # afresh, since its shape varies
        try:
            self._session.run_with_iobinding(self._binding, self._options)
        except Exception:
            if self._options.terminate:
                raise Interrupted from None
            raise
        return np.array(self._binding.get_outputs()[0].numpy())

    def move(self, sources: Sequence[int], start: int) -> None:
        for array in self._cache:
            array[:, start : start + len(sources)] = array[:, sources]

    def set_interrupted(self, interrupted: bool) -> None:
        self._options.terminate = interrupted


def _open_session(ort: Any, path: Path, threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    options.enable_mem_pattern = False  # it would keep a plan for every length of text
    try:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the library's errors have no common base class
        cause = " ".join(str(error).split()).rpartition(" failed:")[2].rstrip(".")
        remedy = "export or copy it again"
        if "external" in cause.lower() or ".data" in cause:
            remedy = "its .data file has to be whole, beside it, and named as at export"
        raise ModelError(f"ONNX Runtime cannot load {path} ({cause}); {remedy}") from None
