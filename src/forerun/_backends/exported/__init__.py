"""Runs programs that were exported for ONNX Runtime or ExecuTorch."""
